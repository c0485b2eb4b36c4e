"""One leg: new servers and stores, a seeded list of faults, and a verdict."""

import json
import time
from array import array
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from campaign.full.checker import Checker, Outcome
from campaign.full.faults import ALL, ANY_SITE, Turn
from campaign.full.marked import BULK_STORE, KEEP_SECONDS, MARKED_STORES
from campaign.full.operator import Operator
from campaign.full.site import DEAD_LETTERS, LOCK_SECONDS, RECEIPTS, RECEIPTS_OF, Site
from campaign.messages import MARK
from campaign.verdict import keep_logs

_CHORE_EVERY = 9
_CHORES = "hold", "retention", "hold", "release", "archive"
_MOST_MISSES = 30
_ALPHA_SHARE, _LEAST_OF_ALPHA = 0.008, 3000
"""All messages of that stream are marked, and each costs as much as twenty bare ones."""


class Settings(NamedTuple):
    seed: int
    messages: int
    faults: int
    with_database: bool = True
    only: tuple[str, ...] = ()
    mutation: str = "none"
    logs: Path | None = None


def run_leg(settings: Settings) -> dict[str, Any]:
    started, injected = time.monotonic(), Counter[str]()
    with ExitStack() as stack:
        share = min(0.5, max(_ALPHA_SHARE, _LEAST_OF_ALPHA / settings.messages))
        site = Site(stack, settings.seed, settings.mutation, alpha_share=share, with_database=settings.with_database)
        if settings.logs:
            stack.callback(keep_logs, site.directory.parent, settings.logs)
        operator = Operator(stack, site, Random(f"holds {settings.seed}"))
        problems = _inject(settings, site, operator, injected)
        if not site.catch_up():
            problems.append(f"the daemon stopped moving, {site.backlog(with_unacknowledged=True)} messages behind")
        operator.finish()
        site.daemon.stop()
        problems += [f"exit {each.code}: {each.said}" for each in site.daemon.exits if not each.failed_start]
        problems += operator.problems()
        endings = operator.endings()
        swept_ns = _settle(operator, problems)
        findings = Checker(_outcome(site, operator, swept_ns)).examine()
    problems += findings.examples
    return {
        "ok": not problems,
        "seed": settings.seed,
        "seconds": round(time.monotonic() - started),
        "faults": injected.total(),
        "faults_by_kind": dict(sorted(injected.items())),
        "commands": dict(sorted(endings.items())),
        "counts": dict(findings.counts),
        "problems": problems,
    }


def _plan(settings: Settings, random: Random) -> Iterator[str]:
    """Each kind once, so that a short run has them all, and then by weight."""
    kinds = ALL if settings.with_database else ANY_SITE
    weights = {name: weight for name, (_, weight) in kinds.items() if name in (settings.only or kinds)}
    yield from random.sample(list(weights), len(weights))
    while True:
        yield from random.choices(list(weights), list(weights.values()))


def _inject(settings: Settings, site: Site, operator: Operator, injected: Counter[str]) -> list[str]:
    random, misses = Random(settings.seed), 0
    plan = _plan(settings, Random(f"plan {settings.seed}"))

    def unpublished() -> int:
        return max(0, settings.messages - sum(each.target for each in site.publishers.values()))

    share = settings.messages // (settings.faults + 1)
    site.publish(share)
    if site.catch_up():
        operator.add_hold().join()
    while (left := settings.faults - injected.total()) and site.catch_up(behind=2 * share + 1):
        if (turns := injected.total() + misses + 1) % _CHORE_EVERY == 0:
            _do_chore(_CHORES[turns // _CHORE_EVERY % len(_CHORES)], operator)
        name = next(plan)
        with (site.directory / "faults.log").open("a") as log:
            print(time.strftime("%X"), name, file=log)
        if ALL[name][0](Turn(site, operator, random, max(share // 2, unpublished() // left))) is not False:
            injected[name] += 1
        elif (misses := misses + 1) > max(_MOST_MISSES, settings.faults):
            break
    site.publish(unpublished())
    return [f"only {injected.total()} of {settings.faults} faults took effect"] if left else []


def _do_chore(chore: str, operator: Operator) -> None:
    """Start a command, which runs on through the next faults."""
    if chore == "hold":
        operator.add_hold()
    elif chore == "release":
        operator.release_hold()
    elif chore == "archive":
        operator.running("archive")
    else:
        operator.running("retention apply", "--yes")


def _settle(operator: Operator, problems: list[str]) -> int:
    """With nothing down, finish all that is due, and ask the product. Returns when the last erasure began."""

    def require(name: str, *options: str) -> str:
        if (command := operator.start(name, *options)).succeeds():
            return command.output
        problems.append(command.complaint())
        return ""

    require("run", "--drain")
    time.sleep(KEEP_SECONDS["brief"])
    swept_ns = time.time_ns()
    if not (erasing := operator.start("retention apply", "--yes")).succeeds() and (
        "pending" not in erasing.output or "FAULT" in erasing.output
    ):
        problems.append(erasing.complaint())
    time.sleep(LOCK_SECONDS + 1)
    require("run", "--drain")
    require("verify")
    for name in MARKED_STORES:
        require("verify", "--store", f"of-{name}")
    if answer := require("coverage", "--format", "json"):
        found = json.loads(answer)
        if not found["missing_is_exact"] or found["pending"] or found["unknown"] or found["filtered_out"]:
            problems.append(f"coverage does not account for every message: {found['streams']}")
    return swept_ns


def _sequences(site: Site, stream: str) -> array[int]:
    """What the publisher was told, and what the stream has of messages whose confirmation was lost."""
    sequences = array("Q", site.publishers[stream].sequences)
    last = site.api(f"STREAM.INFO.{stream}")["state"]["last_seq"]
    for sequence in set(range(1, last + 1)).difference(sequences):
        body = site.api(f"STREAM.MSG.GET.{stream}", {"seq": sequence})["message"]["data"]
        sequences[int(MARK.findall(b64decode(body))[0])] = sequence
    return sequences


def _outcome(site: Site, operator: Operator, swept_ns: int) -> Outcome:
    versions = [each for each in site.bucket.versions() if not each["Key"].startswith(BULK_STORE)]
    return Outcome(
        seed=site.seed,
        sequences={stream: _sequences(site, stream) for stream in site.publishers},
        periods=site.periods,
        holds=operator.holds,
        swept_ns=swept_ns,
        stores=site.stores,
        replicas=site.replicas,
        objects=map(site.bucket.read, versions),
        posted=site.receiver.received,
        letters=site.read_stream(DEAD_LETTERS),
        receipts=site.read_stream(RECEIPTS),
        receipts_of=RECEIPTS_OF,
        public_key=(site.directory / "state/signing.pub").read_text(),
        log=site.log.read_bytes(),
    )
