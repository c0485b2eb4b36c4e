"""A compressed store has the same lines, and every command gives the same answers."""

import json
import shutil
import subprocess

import pytest

from nats_sinks.store.plugins import open_store
from nats_sinks_file.compression import Copy, uncompressed_segments
from nats_sinks_file.folder import Folder
from tests.evidence.helpers import ask, invoke, run, save, write
from tests.support.site import message, numbered, wait_for

GROUNDS = "--authority", "Records office", "--reason", "Request"
MESSAGES = [message(b'{"n":%d,"pad":"%b"}' % (n, b"x" * 500), metadata={"track_id": f"T-{n:04}"}) for n in range(900)]


@pytest.fixture
def filled(site):
    site.configure(sink={"compression": "zstd", "segment_bytes": 600_000})
    write(site.config, [*MESSAGES, message(b"y" * 1_000_000)], batch=70)
    return site


def packed(site):
    return sorted(site.store.glob("*.jsonl.zst"))


def unpacked(site):
    if not shutil.which("zstdcat"):
        pytest.skip("zstdcat is not installed")
    return subprocess.run(
        ["zstdcat", "-f", *(path for path in sorted(site.store.glob("*.jsonl*")) if path.stat().st_size)],
        capture_output=True,
        check=True,
    ).stdout


def answers(site):
    lookups = [ask(site, "query-lineage", "--where", f"track_id=T-{n:04}")["records"] for n in (0, 255, 600, 899)]
    assert all(lookups)
    return lookups, run(site, "export").stdout, run(site, "checkpoint").stdout, ask(site, "verify")["records"]


def test_archive_changes_no_line_and_no_answer(filled):
    lines, before, checkpoint = unpacked(filled), answers(filled), save(filled, "checkpoint", "checkpoint")
    count = len(filled.segments())
    done = ask(filled, "archive")
    assert (done["segments"], done["bytes_before"], done["left"]) == (count, len(lines), 0)
    assert done["bytes_after"] == sum(path.stat().st_size for path in packed(filled)) < len(lines) / 5
    assert [path.stat().st_size for path in filled.segments()] == [0]
    assert {path.stat().st_mode & 0o777 for path in packed(filled)} == {0o600}
    assert (unpacked(filled), answers(filled)) == (lines, before)
    assert "already" in run(filled, "archive").stdout

    filled.configure(sink={"compression": None})
    for index in filled.store.glob("*.sqlite"):
        index.unlink()
    assert answers(filled) == before
    write(filled.config, MESSAGES[:300], batch=70)  # Redeliveries.
    assert ask(filled, "verify", "--checkpoint", checkpoint)["records"] == len(MESSAGES) + 1
    run(filled, "prove", "--where", "track_id=T-0300", "--output", proof := filled.directory / "proof.json")
    invoke("verify-proof", proof, "--key", filled.state / "signing.pub")


def test_the_daemon_compresses_old_and_new_segments_while_readers_read(site):
    site.configure(sink={"segment_bytes": 20_000}, delivery={"batch_size": 50})
    site.drain(numbered(300))
    assert not packed(site)
    site.configure(sink={"compression": "zstd", "segment_seconds": 1})
    daemon = site.start()
    for start in range(300, 1200, 300):
        site.publish(numbered(300, start))
        run(site, "verify")
    site.wait_until_acked()
    wait_for(lambda: len(site.segments()) == 1)
    run(site, "archive")
    daemon.stop()
    site.assert_holds(numbered(1200))
    assert not list(site.store.glob("*.partial"))


def test_erasure_reaches_compressed_segments(filled):
    run(filled, "archive")
    run(filled, "erase", "--where", "track_id=T-0400", "--yes", *GROUNDS)
    assert b"T-0400" not in unpacked(filled) and b"T-0401" in unpacked(filled)
    assert ask(filled, "verify")["erased"] == 1


def test_a_copy_from_before_an_erasure_is_dropped(filled):
    copy = Copy(uncompressed_segments(Folder(filled.store))[0])
    run(filled, "erase", "--where", "track_id=T-0001", "--yes", *GROUNDS)
    assert not list(filled.store.glob("*.partial"))
    assert not copy.put_in_place()
    copy.close()
    assert b"T-0001" not in unpacked(filled)


def test_a_reader_that_listed_the_plain_segments_goes_on(filled):
    with open_store(filled.config) as store, store.reader() as reader:
        [(log, size)] = reader.sizes.items()
        batches = reader.scan(log)
        first = next(batches)
        run(filled, "archive")
        assert len(first) + sum(map(len, batches)) == size


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "recompressed"])
def test_a_damaged_segment_fails_and_is_named(filled, damage):
    run(filled, "archive")
    path = packed(filled)[1]
    data = path.read_bytes()
    if damage == "recompressed":
        data = subprocess.run(["zstd"], input=subprocess.check_output(["zstdcat", path]), capture_output=True).stdout
    flipped = data[:500] + bytes([data[500] ^ 1]) + data[501:]
    path.write_bytes({"flipped": flipped, "cut": data[:-100], "empty": b""}.get(damage, data))
    before = path.read_bytes()
    assert path.name in run(filled, "verify", code=1).output
    run(filled, "export", code=1)
    run(filled, "erase", "--where", "track_id=T-0600", "--yes", *GROUNDS, code=1)
    assert path.read_bytes() == before


def test_an_unpacked_segment_is_taken_and_an_older_one_that_hides_its_twin_is_named(filled):
    first = filled.segments()[0]
    plain = first.read_bytes()
    run(filled, "archive")
    first.write_bytes(plain)
    run(filled, "verify")
    run(filled, "archive")
    assert not first.exists()
    run(filled, "erase", "--where", "track_id=T-0001", "--yes", *GROUNDS)
    first.write_bytes(plain)  # A backup is restored over the store.
    assert f"{first.name}.zst" in run(filled, "verify", code=1).output
    run(filled, "erase", "--where", "track_id=T-0002", "--yes", *GROUNDS, code=1)


def test_a_backup_that_left_out_the_empty_last_segment_grows(filled):
    run(filled, "archive")
    filled.segments()[0].unlink()
    write(filled.config, numbered(3), start=2000)
    assert ask(filled, "verify")["records"] == len(MESSAGES) + 4


def test_a_database_is_not_archived(postgres_site):
    write(postgres_site.config, numbered(1))
    assert "Only a file store" in run(postgres_site, "archive", code=2).stderr


def test_archive_needs_the_setting_and_a_store(site):
    assert "holds no log" in run(site, "archive", code=1).stderr
    write(site.config, numbered(1))
    assert 'compression = "zstd"' in run(site, "archive", code=2).stderr
    site.configure(sink={"compression": "gzip"})
    assert "zstd" in run(site, "archive", code=2).stderr


def test_status_shows_the_space_that_archive_frees(filled):
    before = ask(filled, "status")["space"]
    run(filled, "archive")
    after = ask(filled, "status")["space"]
    assert after["used_bytes"] == sum(path.stat().st_size for path in filled.store.iterdir()) < before["used_bytes"] / 4
    assert after["free_bytes"] > 0
    assert "MB free" in run(filled, "status").stdout


def test_a_compressed_store_is_copied_to_a_compressed_replica(filled):
    run(filled, "archive")
    settings = {**filled.settings, "sink": filled.settings["sink"] | {"directory": "replica", "segment_bytes": 1}}
    (replica := filled.directory / "replica.json").write_text(json.dumps(settings))
    invoke("copy", filled.path, replica)
    write(filled.config, numbered(3), start=2000)
    invoke("copy", filled.path, replica)
    assert list((filled.directory / "replica").glob("*.jsonl.zst"))
    run(filled, "erase", "--where", "track_id=T-0400", "--yes", *GROUNDS)
    invoke("copy", filled.path, replica)
    assert invoke("export", replica).stdout == run(filled, "export").stdout
    invoke("verify", replica)


def test_duckdb_reads_compressed_segments_as_json_lines(filled):
    import duckdb

    run(filled, "archive")
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    query = (
        "SELECT count(*), sum((json->>'$.payload.n')::INTEGER) FROM read_ndjson_objects(?) WHERE json->>'status' = ?"
    )
    found = database.execute(query, [f"{filled.store}/*.jsonl.zst", "stored"]).fetchone()
    assert found == (len(MESSAGES) + 1, sum(range(len(MESSAGES))))
