import pytest


@pytest.fixture(autouse=True)
def brief_status(monkeypatch):
    """`status` would watch the consumer for half a second each time."""
    monkeypatch.setattr("nats_sinks.audit.status._SAMPLE_SECONDS", 0)
