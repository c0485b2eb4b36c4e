from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks import ConfigError, config_from
from nats_sinks.followers import chunks
from nats_sinks.followers.http import retry_after_seconds
from nats_sinks.ledger.note import Signer
from nats_sinks.ledger.receipt import Receipt, open_receipt, sign_receipt

SIGNER = Signer("synthetic", bytes(32))
HTTP = {"type": "http", "url": "https://siem.example/in"}


@pytest.mark.parametrize(
    ("name", "follower", "error"),
    [
        ("a", {}, "followers.a.type: is required"),
        ("a", {"type": "htp"}, "Use one of: http, receipts, file"),
        ("A b", HTTP, "small letters"),
        ("checkpoints", HTTP, "name is taken"),
        ("a", HTTP | {"store": "other"}, "names no store"),
        ("a", HTTP | {"tokn": "hidden"}, "Did you mean `token`"),
        ("a", HTTP | {"url": "https://user:hidden@siem.example"}, "no login"),
        ("a", HTTP | {"url": "https://siem.example/a b"}, "must be an address"),
        ("a", HTTP | {"url": "siem.example"}, "must be an address"),
        ("a", HTTP | {"url": "http://siem.example", "token": "hidden"}, "in plain"),
        ("a", HTTP | {"token": "hidden", "token_header": "X: y"}, "name of a header"),
        ("a", HTTP | {"token_header": "X-Key"}, "needs token"),
        ("a", {"type": "receipts", "subject": "receipts.>"}, "no wildcards"),
        ("a", {"type": "file"}, "followers.a.directory: is required"),
        ("a", {"type": "file", "directory": "b", "artifacts_directory": "c"}, "needs the section"),
    ],
)
def test_a_wrong_follower_is_explained(name, follower, error):
    base = {"nats": {"stream": "S", "consumer": "c"}, "sink": {"type": "file", "directory": "store"}}
    with pytest.raises(ConfigError, match=error) as raised:
        config_from(base | {"followers": {name: follower}})
    assert "hidden" not in str(raised.value)


@given(st.text("0123456789 ,:+-.JanMoGMT\u0663") | st.integers().map(str), st.integers(0, 3600))
def test_retry_after_is_bounded_and_reads_both_forms(text, seconds):
    now = 1_800_000_000
    assert 0 <= retry_after_seconds(text, now) <= 3600
    assert retry_after_seconds(f" {seconds}", now) == seconds
    assert retry_after_seconds(formatdate(now + seconds, usegmt=True), now) == seconds


@given(st.builds(Receipt, key=st.just(SIGNER.verifier.label)), st.binary())
def test_a_receipt_reads_back_and_nothing_else_does(receipt, other):
    data = sign_receipt(receipt, SIGNER)
    assert open_receipt(data, [SIGNER.verifier]) == receipt
    for wrong, keys in (data, [Signer("synthetic", b"1" * 32).verifier]), (data + b" " + other, [SIGNER.verifier]):
        with pytest.raises(ValueError, match=r"^it is not"):
            open_receipt(wrong, keys)


@given(st.lists(st.sampled_from(["file.message", "file.message", "notice", "erased", None]), min_size=1, max_size=40))
def test_chunks_have_each_entry_once(kinds):
    lines = {
        at: b'{"schema":"nats_sinks.%b.v1","log_index":%d,' % (k.encode(), at) for at, k in enumerate(kinds, 7) if k
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_RECORDS", 3)
        found = list(chunks.chunks_of("log", 7, 7 + len(kinds), list(lines.values())))
    assert all(len(chunk.lines) <= 3 for chunk in found)
    found = [half for chunk in found for half in (chunk.halves() if len(chunk.lines) > 1 else [chunk])]
    assert [at for chunk in found for at in range(chunk.start, chunk.stop)] == list(range(7, 7 + len(kinds)))
    for chunk in found:
        its = [lines.get(at) for at in range(chunk.start, chunk.stop)]
        assert chunk.lines == [line for line in its if line and b"message" in line]
        assert not any(its) if chunk.is_damaged else all(its)
