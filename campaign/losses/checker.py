"""Compares the losses that the product reports with the truth. It imports nothing of the product."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

FAILURES = ("unreported", "unrecorded", "false_gap", "false_alarm", "vague", "doubled")


class Published(NamedTuple):
    number: int
    sequence: int
    is_ours: bool
    after_ns: int
    before_ns: int


Finding = tuple[str, str]
Report = dict[str, Any]
"""A loss as `coverage` lists it: `sequences` or `beyond`, `exact`, `after_ns` and `before_ns`."""


def reports_in(notices: list[dict[str, Any]]) -> list[Report]:
    """Return the losses that these notices record, read by docs/formats.md."""
    gaps = [each["data"] | {"beyond": None} for each in notices if each["kind"] == "gap"]
    ends = [each["data"].get("replaces") for each in notices if each["kind"] == "source"]
    return gaps + [end | {"sequences": [], "exact": False} for end in ends if end]


def covers(report: Report, message: Published) -> bool:
    """Whether it names the message's sequence, and its time: a restored stream repeats sequences."""
    if report["after_ns"] > message.before_ns or report["before_ns"] < message.after_ns:
        return False
    if report["beyond"] is not None:
        return bool(message.sequence > report["beyond"])
    if report.get("range_count", 0) > len(report["sequences"]) and message.sequence > report["sequences"][-1][1]:
        return True  # `coverage` lists only the first ranges. The notices have all, and are checked too.
    return any(first <= message.sequence <= last for first, last in report["sequences"])


def uncovered(lost: list[Published], reports: list[Report]) -> list[Published]:
    return [message for message in lost if not any(covers(report, message) for report in reports)]


def false_gaps(published: list[Published], stored: set[int], reports: list[Report]) -> Iterator[Finding]:
    """A gap may name no sequence whose messages are all stored, and an exact one only lost messages of ours."""
    by_sequence = defaultdict(list)
    for message in published:
        by_sequence[message.sequence].append(message)
    for report in reports:
        for sequence in (each for first, last in report["sequences"] for each in range(first, last + 1)):
            absent = [message for message in by_sequence[sequence] if message.number not in stored]
            if not any(message.is_ours or not report["exact"] for message in absent):
                yield "false_gap", f"#{sequence} is not lost, and is in {report}"
                break


class Round(NamedTuple):
    """The truth after one fault, and what the product said."""

    published: list[Published]
    stored: list[int]
    lost_before: set[int]
    new_notices: list[dict[str, Any]]
    all_notices: list[dict[str, Any]]
    coverage: dict[str, Any]
    exit_code: int
    was_caught_up: bool
    must_be_exact: bool


def lost_of(published: list[Published], stored: set[int]) -> list[Published]:
    return [message for message in published if message.is_ours and message.number not in stored]


def check(round_: Round) -> Iterator[Finding]:
    stored, listed = set(round_.stored), round_.coverage["losses"]
    lost = lost_of(round_.published, stored)
    new = [message for message in lost if message.number not in round_.lost_before]
    unaccepted = [report for report in listed if not report["accepted"]]
    if len(stored) < len(round_.stored):
        yield "doubled", f"{len(round_.stored) - len(stored)} messages have two records"
    if hidden := uncovered(lost, listed) + uncovered(new, unaccepted):
        yield "unreported", f"coverage lacks {len(hidden)}, from {hidden[0]}. It has {listed[-3:]}"
    if new and round_.exit_code != 1:
        yield "unreported", f"coverage exits {round_.exit_code} after {len(new)} were lost"
    if hidden := uncovered(lost, reports_in(round_.all_notices)):
        yield "unrecorded", f"the notices lack {len(hidden)}, from {hidden[0]}"
    yield from false_gaps(round_.published, stored, [*listed, *reports_in(round_.new_notices)])
    if round_.was_caught_up and (round_.exit_code or new):
        yield "false_alarm", f"coverage exits {round_.exit_code}, with {len(new)} lost: {unaccepted}"
    if round_.must_be_exact and uncovered(new, [report for report in listed if report["exact"]]):
        yield "vague", f"a loss under a complete filter is only possible: {unaccepted}"
    if round_.coverage["passed_over"] or round_.coverage["pending"]:
        yield "unreported", f"not all is stored: {round_.coverage['streams']}"
