import pytest

from nats_sinks.audit.witnessing import check
from nats_sinks.followers.attesting import AttestingFollower
from tests.followers.conftest import impatient  # noqa: F401


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(check, "QUIET_SECONDS", 0)
    monkeypatch.setattr(AttestingFollower, "poll_seconds", 0.1)
