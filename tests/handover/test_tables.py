"""CSV for spreadsheets, and Parquet for query engines."""

import csv
import io
import json
import re
import subprocess
import sys

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from nats_sinks.admission.admit import Admission
from nats_sinks.audit.spreadsheet import Spreadsheet
from nats_sinks.common.times import parse_time
from nats_sinks.config.load import config_from
from nats_sinks.jetstream.messages import as_delivered
from tests.audit.offline import OfflineSite, json_lines, tracked
from tests.evidence.helpers import admitted, run
from tests.support.admit import MINIMAL
from tests.support.site import message

BODIES = [b'=HYPERLINK("http://x")', b"-5", b'"@SUM(1)"', b"\xff\x00", 'é,"ü"\r\nline\0'.encode(), b"", b"x" * 40_000]
DAY_NS = 86_400 * 10**9


@pytest.fixture
def site(tmp_path):
    """Three days, out of order, with odd bodies and ids, a quarantined message and an erased one."""
    site = OfflineSite(tmp_path)
    odd = [
        message(body, id=name) for body, name in zip(BODIES, ["+1", "007", "1e5", "a,b", '"', None, "z"], strict=True)
    ]
    odd += [message(metadata="{"), message(b'{"a":"x;=1"}', {"Nats-Time-Stamp": "1969-12-31T23:59:59.5Z"})]
    records = admitted(site.config, [*tracked(5), *odd])
    with site.started() as store:
        store.write_batch(
            [replace(r, jetstream_at_ns=r.jetstream_at_ns + n % 3 * DAY_NS) for n, r in enumerate(records)]
        )
    run(site, "erase", "--where", "message_id=m-2", "--authority", "DPO", "--reason", "R-1", "--yes")
    return site


def cells_of(data, delimiter=","):
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=delimiter))


def test_csv_has_the_rows_of_export_as_text_that_excel_leaves_alone(site):
    done, records = run(site, "export", "--format", "csv"), json_lines(run(site, "export").stdout)
    assert done.stdout_bytes.startswith(b"\xef\xbb\xbfrecord,") and done.stdout_bytes.endswith(b"\r\n")
    headings, *lines = cells_of(done.stdout_bytes)
    rows = [dict(zip(headings, line, strict=True)) for line in lines]
    for row, record in zip(rows, records, strict=True):
        assert (row["status"], int(row["stream_sequence"])) == (record["status"], record["stream_sequence"])
        assert parse_time(row["jetstream_at"]) == record["jetstream_at_ns"] // 10**6 * 10**6
    assert (rows[0]["message_id"], rows[0]["payload"]) == ("m-1", '{"n":1}')
    assert json.loads(rows[0]["mission_metadata"]) == {"track_id": "T-1"}
    assert (rows[1]["status"], rows[1]["subject"], rows[1]["payload"]) == ("erased", "", "")
    assert [row["message_id"] for row in rows[5:12]] == ["'+1", "'007", "'1e5", "a,b", '"', "", "z"]
    shown = ['\'=HYPERLINK("http://x")', "'-5", '\'"@SUM(1)"', "/wA=", 'é,"ü"\r\nline\\x00', ""]
    assert [row["payload"] for row in rows[5:11]] == shown
    assert rows[11]["payload"] == "x" * 32_000 + " [cut]" and "Cut 1 cell" in done.stderr
    assert rows[-1]["payload"] == '{"a":"x;\'=1"}'


def records_with(bodies):
    return ADMISSION.admit_all([as_delivered(message(body)) for body in bodies])


ADMISSION = Admission(config_from(MINIMAL))
TEXTS = st.text(st.sampled_from("=+-@\uff1d\t\r\n ;,\"'a1\0\U0001f600"), max_size=8)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_no_cell_is_a_formula_with_either_separator(texts):
    rows = []
    for text, body in texts:
        for record in records_with([body.encode(), json.dumps([body]).encode()]):
            rows.append(("log", b"", replace(record, message_id=text, subject=text, labels=text, classification=text)))
    Spreadsheet(output := io.BytesIO()).write(rows)
    assert list(map(len, cells_of(output.getvalue()))) == [16] * (len(rows) + 1)
    for delimiter in ",;":
        cells = [cell for line in cells_of(output.getvalue(), delimiter) for cell in line]
        assert not [cell for cell in cells if re.match(r"\s*[=+@\uff1d-]", cell)]


def test_duckdb_reads_the_rows_of_export_from_parquet(site, monkeypatch):
    for name, value in ("_GROUP", 4), ("_ROW_GROUP_BYTES", 1), ("_MAX_OPEN_FILES", 2):
        monkeypatch.setattr(f"nats_sinks.audit.parquet.{name}", value)
    run(site, "export", "--format", "parquet", "--output", lake := site.directory / "lake")
    assert sorted(path.name for path in lake.iterdir()) == [f"day=2023-11-{day}" for day in (14, 15, 16)]
    assert {path.stat().st_mode & 0o777 for path in lake.glob("*/*")} == {0o600}
    table = duckdb.read_parquet(f"{lake}/*/*.parquet", hive_partitioning=True)
    types = dict(zip(table.columns, map(str, table.types), strict=True))
    assert [types[name] for name in ("day", "stream_sequence")] == ["DATE", "BIGINT"]
    times = [name for name, kind in types.items() if kind == "TIMESTAMP WITH TIME ZONE"]
    assert times == ["created_at", "jetstream_at", "stored_at"]
    assert not table.filter("epoch_us(jetstream_at) != jetstream_at_ns // 1000").project("log").fetchall()
    assert not table.filter("day != make_timestamp(jetstream_at_ns // 1000)::DATE").project("log").fetchall()
    names = [name for name in types if name not in (*times, "log", "day")]
    rows = table.order("log_index").project(", ".join(names)).fetchall()
    for row, record in zip(rows, json_lines(run(site, "export").stdout), strict=True):
        for name, value in zip(names, row, strict=True):
            is_json = value and name in ("lineage", "mission_metadata", "payload")
            assert (json.loads(value) if is_json else value) == record.get(name), name

    assert "not an empty directory" in run(site, "export", "--format", "parquet", "-o", lake, code=2).stderr
    assert "needs --output" in run(site, "export", "--format", "parquet", code=2).stderr
    program = "import sys; sys.modules['pyarrow'] = None; from nats_sinks.cli.main import main; main()"
    arguments = ["export", site.path, "--format", "parquet", "-o", lake]
    without_extra = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert without_extra.returncode == 2
    assert "'.[parquet]'" in without_extra.stderr
