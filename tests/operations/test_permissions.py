"""The shipped server config, streams and client configs together, on a real server."""

import asyncio
import hashlib
import subprocess
import sys
import tomllib
from contextlib import asynccontextmanager

import nats
import pytest

from nats_sinks.testing.server import NatsServer
from tests.admission.helpers import add_profile
from tests.operations.helpers import DEPLOY
from tests.support.site import Site, cli, message

USERS = "admin", "custody", "auditor", "gateway"


def login(user):
    return {"user": user, "password": f"password-of-{user}"}


def create_streams(server):
    command = [sys.executable, DEPLOY / "nats/create_streams.py", server.url]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def server(tmp_path, monkeypatch):
    for user in USERS:
        monkeypatch.setenv(f"{user.upper()}_PASSWORD", login(user)["password"])
    with NatsServer(tmp_path / "server", config=(DEPLOY / "nats/authorization.conf").read_text()) as server:
        monkeypatch.setenv("NATS_SINKS_NATS_URL", server.url)
        yield server


@pytest.fixture
def site(server, tmp_path):
    create_streams(server)
    shipped = tomllib.loads((DEPLOY / "systemd/nats-sink.toml").read_text())
    with Site(server, tmp_path) as site:
        site.login = login("admin")
        (tmp_path / shipped["nats"]["password_file"]).write_text(login("custody")["password"] + "\n")
        site.configure(
            nats=shipped["nats"] | {"url": server.url, "subject": None},
            dead_letter=shipped["dead_letter"],
            ledger={"checkpoint_subject": shipped["ledger"]["checkpoint_subject"]},
        )
        yield site


@asynccontextmanager
async def connected(server, user):
    errors = []

    async def note(error):
        errors.append(str(error).lower())

    async with await nats.connect(server.url, error_cb=note, **login(user)) as client:
        yield client, errors


async def settle(client):
    """The client can send a PING ahead of what it has buffered, so one round trip is not enough."""
    for _ in range(2):
        await client.flush()


def test_the_daemon_a_gateway_and_an_auditor_can_each_do_their_whole_job(site):
    async def put(link):
        bucket = await link.client.jetstream().object_store("artifacts")
        await bucket.put("scan", b"data")

    site.connected(lambda link: link.client.jetstream().create_object_store("artifacts"))
    site.login = login("gateway")
    site.connected(put)
    add_profile(site, "blob", artifact={part: f"metadata.{part}" for part in ("name", "digest", "size")})
    site.configure(artifacts={"bucket": "artifacts", "directory": "artifacts"})
    site.configure(followers={"gateways": {"type": "receipts", "subject": "receipts"}})
    site.login = login("admin")
    site.add_stream("RECEIPTS", ["receipts.>"])
    site.cli("test-sink")
    cli("synth", DEPLOY / "nats/gateway.toml", "--count", 5)
    manifest = {"profile": "blob", "name": "scan", "digest": hashlib.sha256(b"data").hexdigest(), "size": 4}
    done = site.drain([message(subject="mission.a", metadata=each) for each in (manifest, "{")])
    assert "violation" not in done.stderr
    assert len(site.stream_messages("RECEIPTS")) == 7
    assert site.api("CONSUMER.INFO.MISSION.custody")["ack_floor"]["stream_seq"] == 7
    assert len(site.stream_messages("CUSTODY_REJECTS")) == 1
    assert site.stream_messages("CUSTODY_CHECKPOINTS")
    assert [path.read_bytes() for path in site.directory.glob(f"artifacts/**/{manifest['digest']}")] == [b"data"]

    site.configure(nats=login("auditor") | {"password_file": None})
    assert site.json("status")["counts"]["stored"] == 6
    assert site.json("coverage")["missing"] == 0
    assert create_streams(site.server).count("exists") == 3


NOBODY_PUBLISHES = [
    *(f"$JS.API.STREAM.{verb}.MISSION" for verb in ("DELETE", "PURGE", "UPDATE", "MSG.DELETE")),
    "$JS.API.STREAM.PURGE.CUSTODY_CHECKPOINTS",
    "$JS.API.STREAM.CREATE.OTHER",
    "$JS.API.CONSUMER.DELETE.MISSION.custody",
    "$JS.API.CONSUMER.CREATE.MISSION.other",
    "$JS.ACK.MISSION.other.1.1.1.1.0",
]
DAEMON_PUBLISHES = [
    "$JS.API.STREAM.MSG.GET.MISSION",
    "$JS.API.CONSUMER.MSG.NEXT.MISSION.custody",
    "$JS.ACK.MISSION.custody.1.1.1.1.0",
    "custody.rejects",
    "custody.checkpoints",
    "receipts.mission.a",
]


@pytest.mark.parametrize(
    ("user", "subjects"),
    [("custody", ["mission.a"]), ("auditor", ["mission.a", *DAEMON_PUBLISHES]), ("gateway", DAEMON_PUBLISHES)],
)
def test_what_a_user_does_not_need_is_denied(server, user, subjects):
    published, subscribed = [*NOBODY_PUBLISHES, *subjects], ["mission.>", "custody.rejects", ">", "_INBOX.>"]

    async def attempt():
        async with connected(server, user) as (client, errors):
            for subject in published:
                await client.publish(subject)
            for subject in subscribed:
                await client.subscribe(subject)
            await settle(client)
            return "\n".join(errors)

    refusals = asyncio.run(attempt())
    expected = [f'publish to "{each}"' for each in published] + [f'subscription to "{each}"' for each in subscribed]
    assert [each for each in expected if each.lower() not in refusals] == []


def test_an_auditor_hears_checkpoints_but_not_the_messages_that_the_daemon_pulls(site):
    site.publish([message(b"private", subject="mission.a")])

    async def listen():
        heard = []

        async def note(received):
            heard.append(received)

        async with connected(site.server, "auditor") as (client, _):
            for subject in "_INBOX.*.*", "_INBOX.*.>", "_INBOX.*.*.*", "custody.checkpoints":
                await client.subscribe(subject, cb=note)
            await settle(client)
            await asyncio.to_thread(site.cli, "run", "--drain")
            await settle(client)
        return heard

    heard = asyncio.run(listen())
    assert {each.subject for each in heard} == {"custody.checkpoints"}
    assert b"private" not in {each.data for each in heard}
