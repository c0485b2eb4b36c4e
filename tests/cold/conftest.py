import os

import pytest

from tests.audit.offline import OfflineSite
from tests.support.minio import ENVIRONMENT, Minio


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def bucket(minio):
    return minio.new_bucket()


@pytest.fixture
def offline(tmp_path):
    with OfflineSite(tmp_path) as site:
        yield site
