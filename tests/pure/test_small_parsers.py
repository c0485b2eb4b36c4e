from contextlib import suppress
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.common import ranges, subjects
from nats_sinks.common.text import printable
from nats_sinks.common.times import format_time, parse_duration, parse_time
from nats_sinks.records.fieldpath import FieldPath, FieldReader, each_of

PATTERNS = st.builds(
    lambda tokens, last: ".".join([*tokens, last]),
    st.lists(st.sampled_from("ab*"), max_size=2),
    st.sampled_from("ab*>"),
)
ALL_SUBJECTS = [".".join(tokens) for length in range(1, 5) for tokens in product("abc", repeat=length)]


@pytest.mark.parametrize(
    ("pattern", "taken"), [("a.b", True), ("a.*", True), ("a.>", True), (">", True), ("a", False), ("a.b.>", False)]
)
def test_wildcards_match_as_in_nats(pattern, taken):
    assert subjects.matches(pattern, "a.b") == taken


@given(PATTERNS, PATTERNS)
def test_covering_and_overlap_agree_with_trying_every_subject(one, other):
    ones, others = ({each for each in ALL_SUBJECTS if subjects.matches(pattern, each)} for pattern in (one, other))
    assert subjects.covers(one, other) == (ones >= others)
    assert subjects.overlap(one, other) == bool(ones & others)


@given(st.sets(st.integers(0, 40)), st.integers(0, 40), st.integers(0, 40))
def test_holes_are_the_numbers_that_are_absent(numbers, first, last):
    holes = ranges.holes(first, last, ranges.from_numbers(numbers))
    assert [n for start, end in holes for n in range(start, end + 1)] == sorted(set(range(first, last + 1)) - numbers)


@given(st.integers(-(2**62), 2**62))
def test_times_keep_every_nanosecond(nanoseconds):
    text = format_time(nanoseconds, "microseconds").replace("Z", f"{nanoseconds % 1000:03d}Z")
    assert parse_time(text) == nanoseconds


@pytest.mark.parametrize(
    "text",
    ["2027-01-02T10:00:00Z", "2027-01-02 10:00", "2027-01-02t10:00:00z", "2027-01-02T11:30+01:30", "20270102T100000"],
)
def test_spellings_of_one_time_agree(text):
    assert parse_time(text) == 1798884000 * 10**9


@pytest.mark.parametrize("text", ["01/02/2027", "0001-01-01T00:00:00Z", "", "2027-13-01"])
def test_an_ambiguous_or_impossible_time_is_refused(text):
    with pytest.raises(ValueError):
        parse_time(text)


def test_durations_need_a_unit_that_has_one_meaning():
    assert {parse_duration(text) for text in ("36h", "1.5d", "1.5 Days", "129600s")} == {129_600 * 10**9}
    for text in "90", "6M", "-1d", "1 fortnight":
        with pytest.raises(ValueError):
            parse_duration(text)


@given(st.text(st.characters()))
def test_shown_text_has_no_control_characters(text):
    assert printable(text).isprintable()


@given(st.from_regex(r"(1677|20\d\d|2262)-[01]\d-[0-3]\dT[0-2]\d:[0-6]\d:[0-6]\d(\.\d{1,11})?Z", fullmatch=True))
def test_the_usual_spelling_of_a_time_reads_as_any_other(text):
    def read(spelling):
        with suppress(ValueError):
            return parse_time(spelling)

    assert read(text) == read(text.replace("Z", "+00:00"))


keys = st.sampled_from("ab")
documents = st.recursive(
    st.sampled_from([None, 0, "", "a"]), lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner)
)
paths = st.lists(st.sampled_from(["a", "b", "*", "a|b"]), max_size=3).map(lambda steps: ".".join(["body", *steps]))


@given(documents, st.lists(paths, max_size=6))
def test_paths_that_are_read_together_give_what_each_does_alone(body, texts):
    reader, fields = FieldReader(), {"body": body}
    absent, positions = reader.first(None), [(reader.first(text), reader.all(text)) for text in texts]
    values = reader.read(fields)
    assert values[absent] is None
    for path, (first, every) in zip(map(FieldPath, texts), positions, strict=True):
        assert (values[first], list(each_of(values[every]))) == (path.first(fields), path.all(fields))
