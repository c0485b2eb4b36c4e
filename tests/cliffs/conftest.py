from types import SimpleNamespace

import pytest

from nats_sinks.store import checks
from tests.audit.conftest import offline
from tests.consumer.conftest import site_with

__all__ = ["offline", "site_with"]


@pytest.fixture
def count(monkeypatch):
    """`count(owner, name)` gives a tally of that function's calls, each weighed by `weight` of its arguments."""

    def install(owner, name, weight=lambda *arguments: 1):
        real, tally = getattr(owner, name), SimpleNamespace(total=0)

        def counted(*arguments, **options):
            tally.total += weight(*arguments)
            return real(*arguments, **options)

        def during(call, *arguments):
            tally.total = 0
            tally.result = call(*arguments)
            return tally.total

        monkeypatch.setattr(owner, name, counted)
        tally.during = during
        return tally

    return install


@pytest.fixture
def hashed(count):
    """The lines that are read, as each one is hashed."""
    return count(checks, "leaf_hashes", len)
