import json
from contextlib import ExitStack

import pytest

from tests.support.stores import FileSite, SqlSite


@pytest.fixture
def place(request, server, tmp_path):
    """Makes a site with the config of another, state directory included, but for its store and its artifacts."""

    def make(kind, like):
        (directory := tmp_path / f"place-{len(list(tmp_path.glob('place-*')))}").mkdir()
        database = None if kind == "file" else request.getfixturevalue(kind)
        site = stack.enter_context(SqlSite(server, directory, database) if database else FileSite(server, directory))
        settings = json.loads(json.dumps(like.settings))
        kept = {key: value for key, value in settings.pop("sink").items() if key == "idempotency"}
        if "profile_dirs" in settings.get("mission_metadata", {}):
            settings["mission_metadata"]["profile_dirs"] = [str(tmp_path / "profiles")]
        site.state = like.state
        site.configure(sink=kept, **settings)
        return site

    with ExitStack() as stack:
        yield make
