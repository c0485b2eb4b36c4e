"""The pure parts of the accounting agree with a model made of sets."""

from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.accounting import sources
from nats_sinks.accounting.generations import Generation, Message, add_source
from nats_sinks.accounting.look import Look, Scope
from nats_sinks.accounting.losses import Loss, acceptance_notices, split_by_acceptance, unaccepted_count
from nats_sinks.accounting.sources import Fork
from nats_sinks.accounting.tail import Tail
from nats_sinks.common import ranges
from nats_sinks.jetstream.consumer import ConsumerInfo
from nats_sinks.jetstream.streams import StreamInfo
from nats_sinks.store.storage import Arrival

LAST = 30
NUMBER = st.integers(1, LAST)
RANGES = st.lists(st.tuples(NUMBER, NUMBER), max_size=6)


def as_set(spans):
    return {n for first, last in spans for n in range(first, last + 1)}


def as_ranges(numbers):
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    return list(zip(firsts, sorted(n for n in numbers if n + 1 not in numbers), strict=True))


@given(RANGES, RANGES, NUMBER, NUMBER)
def test_ranges(one, other, first, last):
    """Also those that overlap, are out of order, or are empty."""
    a, b = as_set(one), as_set(other)
    assert ranges.merge(one) == ranges.from_numbers(a) == as_ranges(a)
    assert ranges.count(ranges.merge(one)) == len(a)
    assert ranges.without(one, other) == as_ranges(a - b)
    assert ranges.within(one, other) == as_ranges(a & b)
    assert ranges.holes(first, last, one) == as_ranges(set(range(first, last + 1)) - a)


@given(st.sets(NUMBER, min_size=1), st.lists(st.tuples(st.sampled_from("ab"), st.sets(NUMBER, min_size=1)), max_size=4))
def test_each_lost_sequence_belongs_to_the_first_acceptance_that_names_it(lost, acceptances):
    loss = Loss("S", "a", as_ranges(lost), True, 1, 2)
    notices, expected = [], dict.fromkeys(lost)
    for at, (generation, numbers) in enumerate(acceptances):
        accepted = replace(loss, generation=generation, sequences=as_ranges(numbers))
        notices += acceptance_notices([accepted], str(at), "why")
        expected |= {n: str(at) for n in numbers & lost if generation == "a" and expected[n] is None}
    parts = list(split_by_acceptance(loss, notices))
    found = [(n, part.accepted and part.accepted.authority) for part in parts for n in as_set(part.sequences)]
    assert sorted(found) == sorted(expected.items())
    assert unaccepted_count(parts) == list(expected.values()).count(None)


def look_at(filters, held, last, done, delivered, pending):
    config = {"subjects": ["events.>"], "retention": "limits"}
    stream = StreamInfo("S", config, min(held, default=last + 1), last, 1, 1, len(held), 1)
    info = Look.without_consumer(stream, Scope(not filters, filters)).consumer
    counts = {"num_pending": pending, "num_ack_pending": 0, "num_waiting": 0}
    position = {"delivered": {"consumer_seq": delivered, "stream_seq": done}}
    return Look(stream, ConsumerInfo({"config": info.config, "created": ""} | counts | position), stream, 1)


@given(
    st.booleans(),
    st.lists(st.sampled_from(["ours", "ours", "other", "pull", "evict", "delete", "settle"]), max_size=60),
)
def test_the_tail_reports_each_loss_once_and_no_stored_message(complete, steps):
    filters = [] if complete else ["events.ours"]
    held, ours, stored, reported, last, done = set(), set(), set(), [], 0, 0
    look = look_at(filters, held, 0, 0, 0, 0)
    generation = Generation.of(sources.first_source(look, "c", {}, takes_over=False, stream_is_known=False).data)
    tail = Tail(generation, look, None)
    for step in [*steps, *["pull"] * len(steps), "settle"]:
        waiting = sorted(n for n in held & ours if n > done)
        if step in ("ours", "other"):
            last += 1
            held.add(last)
            if complete or step == "ours":
                ours.add(last)
        elif step == "pull" and waiting:
            stored.add(done := waiting[0])
            tail.committed([done], [1])
        elif step in ("evict", "delete") and held:
            held.remove(sorted(held)[0 if step == "evict" else len(held) // 2])
        elif step == "settle":
            removed = as_ranges(set(range(1, last + 1)) - held)
            tail.see(look_at(filters, held, last, done, len(stored), len(waiting)), removed, kept_up=False)
            exact, possible = tail.lost(tail.absent(tail.passed), removed)
            assert not (possible if complete else exact)
            reported += as_set(exact + possible)
            generation.mark = tail.mark(tail.passed)
            tail.forget_below_mark()
    assert len(reported) == len(set(reported))
    assert not set(reported) & (stored | held)
    assert {n for n in ours - stored if n <= tail.floor} <= set(reported)
    assert ours - stored <= {*reported, *as_set(tail.lost(tail.absent(last), removed)[not complete])}


@given(st.lists(st.lists(st.sampled_from(["a", "b", None]), max_size=8), min_size=1, max_size=3))
def test_generations_stay_apart_whichever_worker_stored_which_message(lives):
    """Each life lists who stored each sequence, if anyone did. The clock stands still."""
    look, known, sizes, arrivals = look_at([], set(), 0, 0, 0, 0), [], Counter(), []
    for life in lives:
        if known:
            notice = sources.source_after_fork(look, "c", dict(sizes), known[-1], Fork(0, 0, ""), Message(0, 1))
        else:
            notice = sources.first_source(look, "c", {}, takes_over=False, stream_is_known=False)
        add_source(known, notice.data)
        for n, log in enumerate(life, 1):
            if log:
                arrivals.append(Arrival(log, sizes[log], n, 1))
                sizes[log] += 1
    expected = [[n for n, log in enumerate(life, 1) if log] for life in lives]
    assert [[each.sequence for each in arrivals if generation.has(each)] for generation in known] == expected
