"""Runs trials side by side. After each fault it checks the product's account, and then accepts the losses."""

import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from campaign.losses import checker, faults
from campaign.losses.trial import Shape, Trial
from campaign.waiting import until
from tests.support import databases

SHAPES = [
    Shape("file", 1, False, "max_msgs", "limits"),
    Shape("file", 1, True, "max_msgs", "limits"),
    Shape("postgres", 3, False, "max_msgs", "limits"),
    Shape("postgres", 1, True, "max_bytes", "limits"),
    Shape("file", 1, False, "max_bytes", "workqueue"),
    Shape("postgres", 2, True, "max_msgs", "limits"),
]
_FAULTS_IN_TRIAL = 10
_AT_ONCE = 4
_RECORDING_SECONDS = 25


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    notices: list[dict[str, Any]] = field(default_factory=list)


def run(seed: int, count: int, stores: list[str], only: list[str], logs: Path | None) -> dict[str, Any]:
    started, random = time.monotonic(), Random(seed)
    names = list(only or faults.ALL)
    plan = [name for _ in range(0, count, len(names)) for name in random.sample(names, len(names))][:count]
    shapes = [shape for shape in SHAPES if shape.store in stores]
    with ExitStack() as stack, ThreadPoolExecutor(_AT_ONCE) as threads:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nats-custody-losses-")))
        database = stack.enter_context(databases.postgres()) if "postgres" in stores else None

        def run_trial(number: int) -> Outcome:
            place, shape = directory / f"trial-{number}", shapes[number % len(shapes)]
            part = plan[number * _FAULTS_IN_TRIAL :][:_FAULTS_IN_TRIAL]
            with ExitStack() as own:
                outcome = _run_trial(Trial(own, place, shape, Random(f"{seed} {number}"), database), number, part)
            if logs and outcome.problems:
                (place / "notices.json").write_text(json.dumps(outcome.notices))
                shutil.copytree(place, logs / place.name, dirs_exist_ok=True)
            return outcome

        outcomes = list(threads.map(run_trial, range(-(-count // _FAULTS_IN_TRIAL))))
    counts = sum((each.counts for each in outcomes), Counter[str]())
    injected = sum((each.faults for each in outcomes), Counter[str]())
    problems = [problem for each in outcomes for problem in each.problems]
    return {
        "ok": not problems,
        "seed": seed,
        "seconds": round(time.monotonic() - started),
        "faults": injected.total(),
        "faults_by_kind": dict(sorted(injected.items())),
        "counts": dict.fromkeys(checker.FAILURES, 0) | counts,
        "problems": problems,
    }


def _run_trial(trial: Trial, number: int, names: list[str]) -> Outcome:
    outcome, lost, notices = Outcome(), set[int](), list[dict[str, Any]]()
    trial.publish_gently(50)
    for name in names:
        try:
            round_ = _play(trial, faults.ALL[name], lost, notices)
            findings = list(checker.check(round_))
        except AssertionError as error:
            findings = [("stuck", str(error)[-1500:])]
        outcome.counts.update(kind for kind, _ in findings)
        outcome.problems += [f"trial {number} ({trial.shape}), {name}: {kind}: {text}" for kind, text in findings]
        print(f"{time.strftime('%X')} trial {number} {name}: {findings or 'ok'}", file=sys.stderr)
        if findings:
            outcome.notices = trial.read_store()[1]
            return outcome
        now_lost = {message.number for message in checker.lost_of(trial.published, set(round_.stored))}
        outcome.faults[name] += 1
        outcome.counts.update(faults_that_lost=bool(now_lost - lost), caught_up=round_.was_caught_up)
        outcome.counts.update(lost=len(now_lost - lost))
        if round_.exit_code:
            trial.site.cli("accept-loss", "--authority", "Campaign", "--reason", name)
        lost, notices = now_lost, trial.read_store()[1]
    trial.stop()
    for command in "coverage", "verify":
        if (done := trial.site.cli(command, code=None)).returncode:
            outcome.problems.append(f"trial {number} ({trial.shape}): {command} at the end: {done.stdout[-500:]}")
    outcome.counts["published"] = len(trial.published)
    return outcome


def _generations(notices: list[dict[str, Any]]) -> set[str]:
    return {each["data"]["generation"] for each in notices if each["kind"] == "source"}


def _play(trial: Trial, fault: faults.Fault, lost: set[int], notices_before: list[dict[str, Any]]) -> checker.Round:
    fault(trial)
    trial.catch_up()

    def is_recorded() -> bool:
        stored, notices = trial.read_store()
        return not checker.uncovered(checker.lost_of(trial.published, set(stored)), checker.reports_in(notices))

    until(is_recorded, _RECORDING_SECONDS, 0.5)
    if fault in faults.RESTORES:  # `accept-loss` needs the daemons to have entered it.
        until(lambda: _generations(trial.read_store()[1]) > _generations(notices_before), _RECORDING_SECONDS, 0.2)
    done = trial.site.cli("coverage", "--format", "json", code=None)
    assert done.stdout, done.stderr
    assert all(daemon.poll() is None for daemon in trial.daemons), [daemon.log[-500:] for daemon in trial.daemons]
    stored, notices = trial.read_store()
    was_restored = any(each["kind"] == "source" and each["data"].get("unsure_through") for each in notices)
    return checker.Round(
        trial.published,
        stored,
        lost,
        new_notices=[notice for notice in notices if notice not in notices_before],
        all_notices=notices,
        coverage=json.loads(done.stdout),
        exit_code=done.returncode,
        was_caught_up=fault in faults.HARMLESS,
        must_be_exact=not (trial.shape.is_narrow or was_restored) and fault in faults.LOSSES,
    )
