import asyncio

import pytest
from gateway import record, report

OTHER_KEY = "synthetic+cedd88d8+Ad/MKOYJUu5ZFXxB54b5mNGACNsHnnNNb4CNVmxM6rjO"


@pytest.fixture
def outbox(tmp_path):
    record(tmp_path, "reading-1", celsius=4.5)
    return tmp_path


def test_a_reading_reaches_custody_and_is_then_deleted(custody, key, outbox):
    asyncio.run(report(custody.url, key, outbox, custody.public_key))
    assert not (outbox / "reading-1.json").exists()
    stored = custody.record("reading-1")
    assert stored.status == "stored", stored.detail
    assert stored.signature.key_id == "buoy-1"


def test_a_reading_under_another_key_is_quarantined_and_kept(custody, outbox):
    asyncio.run(report(custody.url, bytes(32), outbox, custody.public_key, wait_seconds=1))
    assert custody.record("reading-1").reason == "signature_invalid"
    assert (outbox / "reading-1.json").exists()


def test_a_receipt_under_another_key_deletes_nothing(custody, key, outbox):
    asyncio.run(report(custody.url, key, outbox, OTHER_KEY, wait_seconds=1))
    assert (outbox / "reading-1.json").exists()
    asyncio.run(report(custody.url, key, outbox, custody.public_key))
    assert not (outbox / "reading-1.json").exists()
