"""The accounting agrees with a model that looks at each sequence by itself."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from nats_sinks.audit.accounting import StreamSnapshot, account
from nats_sinks.audit.generations import SequenceMap

from nats_sinks.common import ranges

ABSENCES = ("pending", "passed_over", "filtered_out", "missing", "unknown")


def source(first, at_ns, complete=True):
    return {"first_sequence": first, "stream_first": first, "stream_first_at_ns": at_ns, "complete": complete}


@given(st.data(), st.sampled_from([0, 2**16 - 10]), st.integers(1, 30), st.booleans())
def test_each_sequence_is_in_the_one_class_that_the_model_gives(data, base, size, complete):
    numbers = range(base + 1, base + size + 1)
    start = data.draw(st.sampled_from(numbers))
    stored = data.draw(st.lists(st.sampled_from(numbers[start - base - 1 :]), unique=True))
    held = data.draw(st.sets(st.sampled_from(numbers)))
    done, backlog = data.draw(st.integers(base, base + size)), data.draw(st.integers(0, size))

    model = Counter(unknown=base)
    lost = []
    for n in sorted(set(numbers) - set(stored)):
        ours = complete and n >= start
        if n not in held:
            kind = "missing" if ours else "unknown"
        elif n <= done:
            kind = "passed_over" if ours else "filtered_out"
        else:
            kind = "pending" if complete or model["pending"] < backlog else "filtered_out"
        model[kind] += 1
        lost += [n] * (kind == "missing")

    sources = [source(start, start, complete)]
    sequences = SequenceMap(sources)
    for n in stored:
        sequences.add(data.draw(st.sampled_from("abc")), n, n)
    first = min(held, default=numbers[-1] + 1)
    deleted = ranges.from_numbers(n for n in numbers if n > first and n not in held)
    live = StreamSnapshot(first, numbers[-1], first if held else None, deleted, done, backlog)
    result = account(sequences.generations(sources), [], live)

    assert {name: result[name] for name in ABSENCES} == {name: model[name] for name in ABSENCES}
    assert len(stored) + sum(result[name] for name in ABSENCES) == numbers[-1]
    assert result["missing_ranges"] == ranges.from_numbers(lost)


@given(st.lists(st.lists(st.sampled_from(["a", "b", "replays", None]), max_size=8), min_size=1, max_size=3))
def test_lives_stay_apart_whichever_worker_stored_which_message(rest):
    """Each life lists who stored each sequence, if anyone did."""
    lives = [["a", *each] for each in rest]
    sources = [source(1, 100 * number) for number in range(len(lives))]
    sequences = SequenceMap(sources)
    for number, life in enumerate(lives):
        for n, log in enumerate(life, 1):
            if log:
                sequences.add(log, n, 100 * number + n)
    expected = [ranges.from_numbers(n for n, log in enumerate(life, 1) if log) for life in lives]
    assert [life.present() for life in sequences.generations(sources)] == expected
