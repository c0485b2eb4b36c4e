from contextlib import suppress

import pytest

from nats_sinks.audit import verify as verify_module
from nats_sinks.audit.export import write_lines
from nats_sinks.audit.lineage import query_lineage
from nats_sinks.errors import IntegrityError
from tests.audit.offline import all_rows
from tests.support.site import message


@pytest.fixture
def segments(offline):
    """Three segments of six records. The second has entries 8-13 on lines 1-3 and 5-7, and commits on 4 and 8."""
    offline.fill(3, 3)
    offline.configure(sink={"segment_bytes": offline.segments()[0].stat().st_size * 3 // 4})
    offline.fill(3, 3, 3, 3)
    assert len(offline.segments()) == 3
    return offline.segments()


def keep(*numbers):
    return lambda lines: [lines[number - 1] for number in numbers]


def edit(number, old, new):
    return lambda lines: [line.replace(old, new) if at == number else line for at, line in enumerate(lines, 1)]


CHANGES = {
    "record edited": (edit(6, b'{"n":11}', b'{"n":99}'), "line 6: entry 12: edited"),
    "record respaced": (edit(2, b',"status"', b', "status"'), "line 2: entry 9: edited"),
    "record removed": (keep(1, 3, 4, 5, 6, 7, 8), "line 2: entry 9: removed"),
    "records swapped": (keep(1, 2, 3, 4, 5, 7, 6, 8), "line 6: entry 13: out of order"),
    "record repeated": (keep(1, 2, 2, 3, 4, 5, 6, 7, 8), "line 3: entry 10: preceded by a line that was added"),
    "record added": (lambda lines: [*lines[:5], b"{}\n", *lines[5:]], "line 6: entry 12: preceded by"),
    "record appended": (keep(1, 2, 3, 4, 5, 6, 7, 8, 7), "line 9: no checkpoint signs"),
    "batch removed": (keep(5, 6, 7, 8), "line 1: entries 8-10: removed"),
    "commit edited": (edit(4, b"\\n11\\n", b"\\n10\\n"), "line 4: entries 8-10: the commit fails"),
    "commit removed": (keep(1, 2, 3, 5, 6, 7, 8), "line 4: entries 8-10: their commit was removed"),
    "truncated": (lambda lines: [*lines[:5], lines[5][:99]], "line 5: no checkpoint signs"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_verify_exits_1_and_names_the_file_and_line(offline, segments, case):
    change, expected = CHANGES[case]
    segments[1].write_bytes(b"".join(change(segments[1].read_bytes().splitlines(keepends=True))))
    said = offline.cli("verify", code=1).stdout
    assert f"{segments[1].name} {expected}" in said.splitlines()[0]
    assert segments[0].name not in said


@pytest.mark.parametrize(("which", "entries"), [(0, "0-7"), (1, "8-13")])
def test_a_removed_segment_fails_verify_and_export(offline, segments, which, entries):
    segments[which].unlink()
    expected = f"before {segments[which + 1].name} line 1: entries {entries}: removed"
    assert expected in offline.cli("verify", code=1).stdout
    assert f"lacks its entries {entries}" in offline.cli("export", code=1).stderr


def test_a_removed_last_segment_shows_against_the_state_directory(offline, segments):
    segments[2].unlink()
    assert "has 14 entries, though it had 20" in offline.cli("verify", code=1).stdout


@pytest.mark.parametrize("ending", ["09.jsonl", "08.old.jsonl"])
def test_a_renamed_segment_is_named(offline, segments, ending):
    renamed = segments[1].rename(str(segments[1]).replace("08.jsonl", ending))
    assert renamed.name in offline.cli("verify", code=1).stdout


@pytest.mark.parametrize("name", ["extra.jsonl", "folder/extra.jsonl", "{log}.000000000003.jsonl"])
def test_a_stray_file_is_named_even_if_it_is_empty(offline, segments, name):
    stray = offline.store / name.format(log=segments[0].name.partition(".")[0])
    stray.parent.mkdir(exist_ok=True)
    stray.touch()
    assert stray.name in offline.cli("verify", code=1).stdout


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_flip_of_any_byte_is_caught_and_crashes_no_reader(offline, monkeypatch):
    monkeypatch.setattr(verify_module, "_WRITER_GRACE_SECONDS", 0)
    offline.write([message(b'{\n"n":1}\n', metadata={"track_id": "T-1"})], [message(b"\xff")])
    (segment,) = offline.segments()
    sound, keys = segment.read_bytes(), offline.open().state.trusted_keys()
    with offline.open() as store, segment.open("r+b", 0) as file, (offline.directory / "out").open("wb") as output:
        monkeypatch.setattr("os.fsync", lambda descriptor: None)
        assert verify_module.verify(store, keys).ok
        for at, byte in enumerate(sound):
            file.seek(0)
            file.write(sound[:at] + bytes([byte ^ 1 << at % 8]) + sound[at + 1 :])
            assert not verify_module.verify(store, keys).ok, at
            with suppress(IntegrityError):
                query_lineage(store, "subject", "events.test")
                write_lines(all_rows(store), output, wire=True)


def test_readers_say_that_they_left_a_damaged_line_out(offline, segments):
    segments[1].write_bytes(segments[1].read_bytes().replace(b'{"n":8}', b'{"n":8!'))
    exported = offline.cli("export", code=1)
    assert (exported.stdout.count("\n"), "Entries 8-10 of log" in exported.stderr) == (17, True)
    assert "are damaged" in offline.cli("query-lineage", "--field", "message_id", "--value", "m-8", code=1).stderr
