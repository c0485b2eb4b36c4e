"""Small files that claim, or expand to, more than there is memory for."""

import json
from hashlib import sha256
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from nats_sinks.audit.package import layout
from nats_sinks.store import receipts, runs
from nats_sinks_file import frames
from tests.limits.capped import CAP, HUGE, capped, needs_cap
from tests.released.make import SIGNER

MEBIBYTES = HUGE // 2**20


def run_line(stream="EVENTS", log="0001-0123456789ab"):
    count = receipts.MAX_RANGE_RECORDS
    group = {"stream": stream, "earliest_ns": 1, "latest_ns": 2, "indexes": [5, count], "sequences": [1, count]}
    run = {"schema": "nats_sinks.erased_run.v1", "log_index": 4 + count}
    run |= {"parts": [{"receipt": {"log": log, "index": 1}, "group": group}], "sizes": [count], "hashes": [""]}
    return json.dumps(run, separators=(",", ":")).encode()


@needs_cap
@pytest.mark.parametrize("names", [{"stream": "S" * 10_000}, {"log": "L" * 10_000}])
def test_a_run_cannot_multiply_a_long_name(offline, names):
    offline.fill(3)
    with offline.segments()[0].open("ab") as file:
        file.write(run_line(**names) + b"\n")
    assert "no checkpoint signs the 1 lines" in capped("verify", offline.path, code=1)


@needs_cap
@pytest.mark.long
@pytest.mark.parametrize("piece", [b"a" * 2**20, run_line() + b"\n"], ids=["line", "runs"])
def test_a_compressed_segment_that_expands_without_end_is_damage(offline, piece):
    offline.configure(sink={"compression": "zstd"})
    offline.fill(3)
    offline.cli("archive")
    offline.fill(1)
    [sealed] = offline.store.glob("*.zst")
    pieces = [piece] * (20 if piece.startswith(runs.PREFIX) else 2 * HUGE // len(piece))
    step = 2**20 // len(piece)
    chunks = (b"".join(pieces[at : at + step]) for at in range(0, len(pieces), step))
    sealed.write_bytes(b"".join(frames.compress(chunks, lambda lines: None)))
    assert sealed.stat().st_size < 2**22
    # A batch may have 256 MiB, and a reader holds the next while it checks one.
    assert "FAILED" in capped("verify", offline.path, code=1, most=2 * CAP)


@needs_cap
@pytest.mark.long
@pytest.mark.parametrize("name", [layout.SIGNATURE, layout.DIGESTS, layout.MANIFEST])
def test_a_zip_bomb_is_refused(tmp_path, name):
    digest = sha256()
    with ZipFile(path := tmp_path / "case.zip", "w", ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open(name, "w") as file:
            for _ in range(MEBIBYTES):
                file.write(b" " * 2**20)
                digest.update(b" " * 2**20)
        digests = f"{digest.hexdigest()}  {name}\n".encode()
        signature = SIGNER.sign(layout.statement(sha256(digests).hexdigest()))
        for other, content in (layout.DIGESTS, digests), (layout.SIGNATURE, signature):
            if other != name:
                archive.writestr(other, content)
    assert f"{name} is larger than" in capped("verify-proof", path, "--key", SIGNER.verifier, code=1)
