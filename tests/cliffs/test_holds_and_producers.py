"""Judging a record costs the same under any number of holds, and counting producers takes bounded memory."""

import random
import tracemalloc

import pytest

from nats_sinks.audit import series
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.retention import scope
from nats_sinks.audit.retention.scope import Scopes
from nats_sinks.audit.selection import Selection
from nats_sinks.config.load import config_from
from nats_sinks.records.record import Series
from tests.audit.offline import EPOCH_NS
from tests.coverage.events import reading
from tests.evidence.helpers import admitted, ask, run
from tests.support.admit import MINIMAL
from tests.support.site import message

CONFIG = config_from(MINIMAL)
KINDS = {
    "a value": lambda n: Selection({"track_id": (f"T-{n}.",)}),
    "a shared value and another": lambda n: Selection({"mission_id": ("M",), "track_id": (f"T-{n}.",)}),
    "a body that is no JSON": lambda n: Selection({"body.ship": (f"SHIP-{n}.",)}),
    "a subject": lambda n: Selection(subjects=(f"events.*.{n}.>",)),
    "a subject as a value": lambda n: Selection({"subject": (f"events.*.{n}.>",)}),
    "a marking and a subject": lambda n: Selection({"mission_id": ("M",)}, (f"events.a.{n}.x",)),
    "a window": lambda n: Selection({"mission_id": ("M",)}, (), EPOCH_NS + n, EPOCH_NS + n + 1, "jetstream"),
}


def event(n):
    metadata = {"mission_id": "M", "track_id": f"T-{n}."}
    return message(b"text of SHIP-%d." % n, subject=f"events.a.{n}.x", metadata=metadata)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_hold_that_covers_a_record_is_compared_with_it(kind, count):
    records = admitted(CONFIG, [event(n) for n in range(1, 41)])
    scopes = Scopes([KINDS[kind](n) for n in range(21, 321)], ReaderKeys(CONFIG))
    conditions, patterns = count(scope._Condition, "is_met"), count(scope.subjects, "matches")
    assert [list(scopes.covering(record)) for record in records] == [[]] * 20 + [[n] for n in range(20)]
    assert conditions.total + patterns.total <= 40


def test_many_scopes_cover_what_each_would_if_it_were_compared(monkeypatch):
    draw, keys = random.Random(0), ReaderKeys(CONFIG)

    def word():
        return "".join(draw.choices("abA1.(é", k=draw.choice([1, 2, 3, 3, 20])))

    def subject(*tokens):
        return ".".join(draw.choices(["a", "B", *tokens], k=draw.randrange(1, 4)))

    def moment():
        return draw.choice([None, None, EPOCH_NS + draw.randrange(60)])

    def selection():
        choices = {"body.x": (word(), word()), "track_id": (word(),), "subject": (subject("*", ">"),)}
        where = dict(draw.sample(sorted(choices.items()), draw.randrange(3)))
        patterns = tuple(subject("*", "b") + draw.choice(["", ".>"]) for _ in range(draw.randrange(3)))
        return Selection(where, patterns, moment(), moment(), draw.choice(["created", "jetstream"]))

    selections = [selection() for _ in range(300)]
    texts = [value for each in selections for value in each.where.get("body.x", ())]
    messages = [
        message(
            draw.choice(['{"x":"%s"}', "%s and more"]).replace("%s", draw.choice(texts)).encode(),
            draw.choice([{}, {"Nats-Time-Stamp": "soon"}]),
            subject("*"),
            metadata=draw.choice([{"track_id": word()}, "{" + word()]),
        )
        for _ in range(60)
    ]
    records, scopes = admitted(CONFIG, messages), Scopes(selections, keys)
    sieved = [list(scopes.judged(record)) for record in records]
    scopes._paths, scopes._windows = {}, []
    scopes._for_subject = {record.subject.casefold(): 2 ** len(selections) - 1 for record in records}
    assert sieved == [list(scopes.judged(record)) for record in records]
    assert sum(map(len, sieved)) > 300


def counted(producers, rounds):
    tracks = series.Producers()
    for number in rounds:
        for producer in range(producers):
            first = number + (producer % 100 == 99 and number > 0)
            tracks.add(Series("p", (f"d-{producer:05}",), None, first, first, 2**70, 10), number)
    try:
        return tracks.summary()
    finally:
        tracks.close()


def test_producers_beyond_the_memory_are_counted_exactly(monkeypatch):
    monkeypatch.setattr(series, "MAX_LISTED", 30)
    in_memory = counted(300, [0, 2, 1, 1])
    monkeypatch.setattr(series, "_TRACKS_IN_MEMORY", 50)
    assert counted(300, [0, 2, 1, 1]) == in_memory
    peaks = []
    for producers in 200, 2000:
        tracemalloc.start()
        listed, total, with_gaps = counted(producers, [0, 1])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (len(listed), total, with_gaps, sum(each["gap_count"] for each in listed)) == (30, 2000, 20, 20)
    assert peaks[1] < 1.5 * peaks[0]


def test_coverage_says_how_many_producers_it_does_not_list(offline, monkeypatch):
    monkeypatch.setattr(series, "MAX_LISTED", 55)
    offline.write([reading(0, f"meter-{n:02}") for n in range(60)], [reading(9, "meter-59")])
    found = ask(offline, "coverage", "--offline", "--show-values")
    assert (len(found["producers"]), found["producer_count"], found["producers_with_gaps"]) == (55, 60, 1)
    assert found["producers"][-1]["missed_intervals"] == 8
    assert "10 more producers. The first 55 are in" in run(offline, "coverage", "--offline").stdout
