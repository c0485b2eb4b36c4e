"""The campaign: all legs run at once, each through its own seeded list of faults.

The seed fixes the messages and each leg's faults. How the legs interleave is up to the machine.
"""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from campaign.faults import Fault, Turn, plan
from campaign.leg import Leg
from campaign.rig import Rig
from campaign.verdict import judge, keep_logs
from campaign.waiting import until

# Shares of the messages. A row costs several times a line, and a stream that deletes on ACK costs more too.
_STORE_SHARES = {"file": 9, "postgres": 1}
RETENTION_SHARES = {"limits": 2, "workqueue": 1, "interest": 1}


@dataclass
class Settings:
    seed: int
    messages: int
    faults: int
    stores: list[str]
    retentions: list[str]
    only: list[str]
    mutation: str
    logs: Path | None


def run(settings: Settings) -> dict[str, Any]:
    started = time.monotonic()
    with ExitStack() as stack:
        rig = Rig(stack, settings.seed, settings.stores, settings.mutation)
        if settings.logs:
            stack.callback(keep_logs, rig.directory, settings.logs)
        work = [
            (Leg(stack, rig, store, retention), messages, faults)
            for store, retention, messages, faults in _share_out(settings)
        ]
        with ThreadPoolExecutor(len(work)) as threads:
            try:
                injected = sum(threads.map(lambda each: _drive(*each), work), Counter[str]())
            finally:
                rig.cancelled.set()
        driven = time.monotonic()
        result = judge([leg for leg, _, _ in work])
    return {
        "seed": settings.seed,
        "mutation": settings.mutation,
        "seconds": round(time.monotonic() - started),
        "seconds_checking": round(time.monotonic() - driven),
        "faults": injected.total(),
        "faults_by_kind": dict(sorted(injected.items())),
        **result,
    }


def _split(total: int, shares: list[int]) -> list[int]:
    parts = [total * share // sum(shares) for share in shares]
    return [parts[0] + total - sum(parts), *parts[1:]]


def _share_out(settings: Settings) -> list[tuple[str, str, int, list[Fault]]]:
    stores, retentions, legs = settings.stores, settings.retentions, []
    by_store = _split(settings.messages, [_STORE_SHARES[store] for store in stores])
    for store, messages, count in zip(stores, by_store, _split(settings.faults, [1] * len(stores)), strict=True):
        faults = plan(Random(f"{settings.seed} {store}"), store, count, settings.only)
        for at, part in enumerate(_split(messages, [RETENTION_SHARES[each] for each in retentions])):
            legs.append((store, retentions[at], part, faults[at :: len(retentions)]))
    return legs


def _drive(leg: Leg, messages: int, faults: list[Fault]) -> Counter[str]:
    started, injected = time.monotonic(), Counter[str]()
    # One slice goes first, so that the first fault finds a store with something to lose.
    first, *slices = _split(messages, [1] * (len(faults) + 1))
    leg.publisher.target = first
    moving = leg.catch_up()
    for number, (fault, size) in enumerate(zip(faults, slices, strict=True)):
        if not moving:
            break
        until(lambda: all(daemon.ready or daemon.given_up for daemon in leg.daemons), 20)
        if any(daemon.given_up for daemon in leg.daemons):
            break
        if fault(Turn(leg, Random(f"{leg.rig.seed} {leg.stream} {number}"), size)) is not False:
            injected[fault.__name__] += 1
        # Some backlog stays, so that a fault can meet the redeliveries of the last.
        moving = leg.catch_up(behind=size)
        progress = f"{number + 1}/{len(faults)} {fault.__name__}, {leg.witness.acked.count:,} ACKed"
        print(f"{time.strftime('%X')} {time.monotonic() - started:4.0f} s {leg.stream} {progress}", file=sys.stderr)
    leg.finish(moving=moving)
    return injected
