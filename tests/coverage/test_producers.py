"""What producers say they sent, and what admission noted."""

from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.audit.series import Producers
from nats_sinks.common import ranges
from nats_sinks.records.record import Series
from tests.consumer.helpers import bad
from tests.coverage.events import ENCRYPTION, reading, segment
from tests.support.site import message


def coverage(site, *arguments):
    return site.json("coverage", "--offline", "--show-values", *arguments)


def figures(site, *names):
    return [tuple(each[name] for name in names) for each in coverage(site)["producers"]]


def test_a_late_segment_closes_its_gap_and_moves_the_watermark(offline):
    names = ("gaps", "missing_sequences", "late_arrivals", "watermark_sequence")
    offline.write([segment(1, 10), segment(21, 30), segment(41, 50)])
    assert figures(offline, *names) == [([[11, 20], [31, 40]], 20, 0, 10)]
    offline.write([segment(11, 20)])
    assert figures(offline, *names) == [([[31, 40]], 10, 1, 30)]


def test_ranges_overlap_only_within_one_boot_of_one_device_and_a_retry_is_no_overlap(offline):
    offline.write([segment(1, 10), segment(1, 10), segment(8, 15), segment(1, 9, boot="b2"), segment(1, 9, device="z")])
    assert figures(offline, "producer", "boot", "overlaps", "overlapping_sequences") == [
        ("dev-1", "b2", 0, 0),
        ("dev-1", "boot-1", 1, 3),
        ("z", "boot-1", 0, 0),
    ]


def test_readings_that_skip_their_interval_are_missed_until_they_come(offline):
    start = 1_767_225_600 * 10**9
    offline.write([reading(minute) for minute in (0, 1, 5, 6)])
    assert figures(offline, "missed_intervals", "late_arrivals", "watermark_ns") == [(3, 0, start + 60 * 10**9)]
    offline.write([reading(2)])
    assert figures(offline, "missed_intervals", "late_arrivals", "watermark_ns") == [(2, 1, start + 120 * 10**9)]


def test_encrypted_series_count_only_with_decrypt(offline):
    offline.configure(encryption=ENCRYPTION)
    offline.write([segment(1, 10), segment(21, 30)])
    blind = coverage(offline)
    assert blind["producers"] == [] and "--decrypt" in blind["notes"][-1]
    assert coverage(offline, "--decrypt")["producers"][0]["gaps"] == [[11, 20]]


def test_flags_reasons_and_each_unknown_profile_version_are_counted(offline):
    unknown = [message(metadata={"profile": "novel", "profile_version": version}) for version in (1, "1", 2)]
    offline.write([*unknown, segment(1, 2, statistics={"dropouts": 3}), segment(9, 3), bad(), bad()])
    result = coverage(offline)
    assert result["flags"] == {"profile_unknown": 3, "dropouts": 1}
    assert list(result["reasons"].values()) == [2, 1] and result["quarantined"] == 3
    assert result["unknown_profiles"] == [
        {"profile": "novel", "version": "1", "count": 2},
        {"profile": "novel", "version": "2", "count": 1},
    ]


def test_the_table_escapes_names_and_counts_the_gaps_that_it_leaves_out(offline):
    offline.write([segment(n, n, device="\x1b[2J") for n in range(1, 62, 2)])
    said = offline.cli("coverage", "--offline", "--show-values").stdout
    assert r"\x1b[2J" in said and "2, 4, 6 and 27 more ranges" in said


def test_producers_and_unknown_profiles_are_named_only_when_asked(offline):
    offline.write([segment(1, 10), message(metadata={"profile": "novel"})])
    for form in "table", "json":
        asked = offline.cli("coverage", "--offline", "--format", form, "--show-values").stdout
        plain = offline.cli("coverage", "--offline", "--format", form).stdout
        assert [(name in asked, name in plain) for name in ("dev-1", "boot-1", "novel")] == [(True, False)] * 3


def test_an_edited_record_is_an_error_that_points_to_verify(offline):
    offline.write([message(metadata={"profile": "novel"})])
    [path] = offline.segments()
    path.write_bytes(path.read_bytes().replace(b'{"profile"', b'{"pr0file"'))
    assert "nats-sink verify" in offline.cli("coverage", "--offline", code=1).stderr


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 5)), min_size=1, max_size=12))
def test_the_figures_equal_those_of_a_set_of_numbers(spans):
    producers, seen, shared, late = Producers(), set(), [], 0
    for arrived, (first, more) in enumerate(spans):
        producers.add(Series("p", ("d",), None, first, first + more, None, None), arrived)
        numbers = set(range(first, first + more + 1))
        shared.append(len(numbers & seen))
        late += first + more < max(seen, default=0)
        seen |= numbers
    absent = set(range(min(seen), max(seen))) - seen
    [found] = producers.summary().listed
    assert found["gaps"] == ranges.from_numbers(absent)
    assert found["watermark_sequence"] == min(absent, default=max(seen) + 1) - 1
    assert (found["overlaps"], found["overlapping_sequences"]) == (sum(map(bool, shared)), sum(shared))
    assert found["late_arrivals"] == late
