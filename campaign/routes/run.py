"""Injects a seeded list of faults, lets the daemon finish, and judges the result."""

import json
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import Any

from campaign.routes.checker import examine
from campaign.routes.faults import ALL, Turn
from campaign.routes.site import Site
from campaign.verdict import keep_logs

_MESSAGES_A_TURN = 1500


def run(seed: int, faults: int, stores: list[str], only: list[str], logs: Path | None) -> dict[str, Any]:
    started, random, kinds = time.monotonic(), Random(seed), only or list(ALL)
    injected, problems = Counter[str](), []
    with ExitStack() as stack:
        site = Site(stack, seed, with_database="postgres" in stores)
        if logs:
            stack.callback(keep_logs, site.directory.parent, logs)
        site.publish(_MESSAGES_A_TURN)
        # Each kind once, so that a short run has them all.
        for name in (random.sample(kinds, len(kinds)) + random.choices(kinds, k=faults))[:faults]:
            # Some backlog stays, so that a fault can meet the redeliveries of the last.
            if not site.catch_up(behind=_MESSAGES_A_TURN // 2):
                break
            if ALL[name](Turn(site, random, _MESSAGES_A_TURN)) is False:
                problems.append(f"{name} did not take effect")
            injected[name] += 1
            print(f"{time.monotonic() - started:4.0f} s {injected.total()}/{faults} {name}", file=sys.stderr)
        if not site.catch_up() or injected.total() < faults:
            problems.append("the daemon stopped moving")
        site.daemon.stop()
        problems += [f"exit {each.code}: {each.said}" for each in site.daemon.exits if not each.failed_start]
        problems += _ask_the_product(site)
        findings = examine(site)
    problems += findings.examples
    return {
        "ok": not problems,
        "seed": seed,
        "seconds": round(time.monotonic() - started),
        "faults": injected.total(),
        "faults_by_kind": dict(sorted(injected.items())),
        "counts": dict(findings.counts),
        "problems": problems,
    }


def _ask_the_product(site: Site) -> list[str]:
    problems = []
    for command in ["run", "--drain"], ["verify"], ["coverage", "--format", "json"]:
        if (done := site.command(*command)).returncode:
            problems.append(f"{command[0]}: {(done.stdout + done.stderr).strip()[-1500:]}")
    if not done.returncode:
        found = json.loads(done.stdout)
        if not found["missing_is_exact"] or found["pending"] or found["unknown"] or found["filtered_out"]:
            problems.append(f"coverage does not account for every message: {found['streams']}")
    return problems
