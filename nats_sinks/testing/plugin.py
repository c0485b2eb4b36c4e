"""The pytest plugin. It is loaded in every test run, so it imports nothing until a test asks for a fixture."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from nats_sinks.testing.custody import Custody


@pytest.fixture
def custody_config() -> dict[str, Any]:
    """Config sections for `custody`. Override this fixture to add profiles, policy or keys."""
    return {}


@pytest.fixture
def custody(
    custody_config: dict[str, Any], tmp_path_factory: pytest.TempPathFactory, request: pytest.FixtureRequest
) -> Iterator[Custody]:
    """A private nats-server with a stream on `mission.>`, and a running sink."""
    from nats_sinks.testing.custody import running_custody

    with running_custody(tmp_path_factory.mktemp("custody"), custody_config, Path(request.path).parent) as running:
        yield running
