"""The soak: cycles of a burst, an idle spell and a store outage, after which a daemon must be no larger."""

import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.process import descendants
from campaign.leg import Leg
from campaign.rig import Rig
from campaign.verdict import judge, keep_logs
from campaign.waiting import until

Sample = dict[str, float]

_CYCLE_SECONDS = 30
_FEWEST_CYCLES = 6
_BURST = {"file": 10_000, "postgres": 3_000}
# The allocator and the index's page cache move by a few megabytes. A count has no such excuse.
_ALLOWED_GROWTH = {"memory_mib": 8, "descriptors": 0, "threads": 0, "tasks": 0}


def soak(seed: int, minutes: float, stores: list[str], logs: Path | None) -> dict[str, Any]:
    started = time.monotonic()
    cycles = max(_FEWEST_CYCLES, round(minutes * 60 / _CYCLE_SECONDS))
    with ExitStack() as stack:
        rig = Rig(stack, seed, stores)
        if logs:
            stack.callback(keep_logs, rig.directory, logs)
        legs = [Leg(stack, rig, store, "limits") for store in stores]
        until(lambda: all(daemon.ready for leg in legs for daemon in leg.daemons), 60)
        pids = {f"{leg.stream} {at}": (leg, each.process.pid) for leg in legs for at, each in enumerate(leg.daemons)}
        samples: dict[str, list[Sample]] = {name: [] for name in pids}
        outages = 0
        while outages < cycles and _cycle(legs, minutes * 60 / cycles):
            outages += 1
            try:
                for name, (leg, pid) in pids.items():
                    samples[name].append(_sample(leg, pid))
                    print(f"{outages}/{cycles} {name} {samples[name][-1]}", file=sys.stderr)
            except FileNotFoundError:
                break  # A daemon has exited, which the verdict reports.
        for leg in legs:
            leg.finish()
        result = judge(legs)
    grew = [f"{name}: {problem}" for name, series in samples.items() for problem in growth(series)]
    grew += [
        f"{name}: only {len(series)} of {cycles} cycles" for name, series in samples.items() if len(series) < cycles
    ]
    return {
        "seed": seed,
        "seconds": round(time.monotonic() - started),
        "faults": outages * len(legs),
        **result,
        "ok": result["ok"] and not grew,
        "not_flat": grew,
        "samples": samples,
    }


def _cycle(legs: list[Leg], seconds: float) -> bool:
    end = time.monotonic() + seconds
    for leg in legs:
        leg.publisher.target += _BURST[leg.store]
    if not all(leg.catch_up() for leg in legs):
        return False
    time.sleep(seconds / 5)
    with ExitStack() as outages:
        for leg in legs:
            outages.enter_context(leg.store_outage())
            leg.publisher.target += _BURST[leg.store]
        time.sleep(seconds / 5)
    moving = all(leg.catch_up() for leg in legs)
    time.sleep(max(0, end - time.monotonic() - 1))
    return moving


def _status(pid: int) -> dict[str, str]:
    return dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())


def _sample(leg: Leg, pid: int) -> Sample:
    """The least of several readings, since a call in progress has a thread, a task or a socket of its own."""
    readings: list[Sample] = []
    process = Path(f"/proc/{pid}")
    for _ in range(4):
        status, *helpers = map(_status, [pid, *descendants(pid)])
        readings.append(
            {
                # Not all that is resident: the kernel can take back a program's code, which would hide a leak.
                "memory_mib": round(sum(int(each["RssAnon"].split()[0]) for each in (status, *helpers)) / 1024, 1),
                "descriptors": len(list((process / "fd").iterdir())),
                "threads": int(status["Threads"]),
                "tasks": int((leg.notes / f"tasks-{pid}").read_bytes()),
            }
        )
        time.sleep(0.1)
    return {measure: min(reading[measure] for reading in readings) for measure in _ALLOWED_GROWTH}


def growth(samples: list[Sample]) -> list[str]:
    """Compares the last third with the middle one. In the first, caches fill."""
    third, problems = len(samples) // 3, []
    for measure, allowed in _ALLOWED_GROWTH.items() if third else ():
        values = [sample[measure] for sample in samples]
        earlier = values[third:-third]
        # A count may flicker between two values, so it must pass the highest before it has grown.
        before, after = median(earlier) if allowed else max(earlier), median(values[-third:])
        if after > before + allowed:
            problems.append(f"{measure} grew from {before:g} to {after:g}")
    return problems
