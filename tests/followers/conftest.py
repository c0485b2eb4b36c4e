import pytest

from nats_sinks.daemon import following
from tests.consumer.conftest import site_with  # noqa: F401
from tests.followers.helpers import receiving
from tests.replicas.conftest import place  # noqa: F401


@pytest.fixture
def receiver(site):
    """The far side of the follower `siem`."""
    with receiving() as receiver:
        site.configure(followers={"siem": {"type": "http", "url": receiver.url}})
        yield receiver


@pytest.fixture
def impatient(monkeypatch):
    """A drain gives up on a follower at its first fault."""
    monkeypatch.setattr(following, "FAILING_SECONDS", 0)
