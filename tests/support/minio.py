"""A private MinIO on loopback, and a site's view of its bucket."""

import os
import secrets
import socket
import subprocess
from contextlib import suppress

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.programs import minio
from tests.support.site import wait_for

USER, PASSWORD = "custody", "custody-test-only"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": USER,
    "AWS_SECRET_ACCESS_KEY": PASSWORD,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class Minio:
    def __init__(self, directory):
        self.directory, self._process = directory, None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        self.client = boto3.Session(USER, PASSWORD, region_name="us-east-1").client(
            "s3", endpoint_url=self.url, config=config
        )

    def start(self):
        if self._process and self._process.poll() is None:
            return
        settings = {"ROOT_USER": USER, "ROOT_PASSWORD": PASSWORD, "UPDATE": "off", "BROWSER": "off"}
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [minio(), "server", "--address", f"127.0.0.1:{self.port}", self.directory / "data"],
                env={"HOME": str(self.directory)} | {f"MINIO_{name}": value for name, value in settings.items()},
                stdout=log,
                stderr=log,
            )
        wait_for(self._answers, 60)

    def _answers(self):
        assert self._process.poll() is None, (self.directory / "log").read_text()
        with suppress(BotoCoreError, ClientError):
            return self.client.list_buckets()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def new_bucket(self, *, lock=True):
        self.start()
        self.client.create_bucket(Bucket=(name := f"b{secrets.token_hex(6)}"), ObjectLockEnabledForBucket=lock)
        return Objects(self, name)


class Objects:
    """Acts on a bucket behind the product's back."""

    def __init__(self, server, name):
        self.server, self.name = server, name
        self.settings = {"url": f"s3://{name}/years/of", "endpoint_url": server.url}

    def call(self, operation, **arguments):
        return getattr(self.server.client, operation)(Bucket=self.name, **arguments)

    def versions(self):
        """Each as the arguments that name it, in order of name."""
        rows = self.call("list_object_versions").get("Versions", ())
        return [{"Key": row["Key"], "VersionId": row["VersionId"]} for row in rows]

    def read(self, version):
        return self.call("get_object", **version)["Body"].read()
