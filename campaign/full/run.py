"""Shares the totals out among legs, runs a few at a time, and saves each verdict as it comes."""

import json
import multiprocessing
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from campaign.full.checker import FAILURES
from campaign.full.leg import Settings, run_leg

_TALLIES = "counts", "faults_by_kind", "commands"


def _in_worker(settings: Settings) -> dict[str, Any]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that its servers and scratch files go.
    sys.setswitchinterval(0.001)
    try:
        return run_leg(settings)
    except Exception:  # The other legs still say something.
        return {"seed": settings.seed, "faults": 0, "problems": [f"the rig failed: {traceback.format_exc()}"]}


def _total(legs: list[dict[str, Any]]) -> dict[str, Any]:
    tallies = {name: Counter[str]() for name in _TALLIES}
    tallies["counts"].update(dict.fromkeys(["confirmed", *FAILURES], 0))
    for leg in legs:
        for name, tally in tallies.items():
            tally.update(leg.get(name, {}))
    problems = [f"seed {leg['seed']}: {problem}" for leg in legs for problem in leg["problems"]]
    return {"legs_done": len(legs), "faults": sum(leg["faults"] for leg in legs), **tallies, "problems": problems}


def _progress(leg: dict[str, Any], total: dict[str, Any], count: int) -> str:
    counts = total["counts"]
    so_far = f"{counts['confirmed']:,} messages, {total['faults']:,} faults, {counts['erased']:,} erased"
    failures = ", ".join(f"{counts[name]:,} {name}" for name in FAILURES)
    verdict = f"leg {total['legs_done']}/{count}, seed {leg['seed']}: {'FAILED' if leg['problems'] else 'passed'}"
    return "\n  ".join([f"{verdict}. So far {so_far}; {failures}", *leg["problems"]])


def run(whole: Settings, count: int, at_once: int, results: Path | None) -> dict[str, Any]:
    """A leg's seed is the run's plus its number. If interrupted, it answers for the legs that were done."""
    share = whole._replace(messages=-(-whole.messages // count), faults=-(-whole.faults // count))
    plans = [share._replace(seed=whole.seed + number) for number in range(count)]
    started, legs = time.monotonic(), []
    pool = multiprocessing.get_context("spawn").Pool(min(at_once, count), maxtasksperchild=1)
    with suppress(KeyboardInterrupt), pool:
        for leg in pool.imap_unordered(_in_worker, plans):
            legs.append(leg)
            print(f"{time.monotonic() - started:4.0f} s {_progress(leg, _total(legs), count)}", file=sys.stderr)
            if results:
                with results.open("a") as file:
                    print(json.dumps({"leg": leg, "so_far": _total(legs)}), file=file)
    total = _total(legs)
    if len(legs) < count:
        total["problems"].append(f"interrupted after {len(legs)} of {count} legs")
    return {"ok": not total["problems"], "seed": whole.seed, "seconds": round(time.monotonic() - started), **total}
