"""Servers, accounts and logins as people have them."""

import asyncio
import random
from contextlib import contextmanager

import pytest

from nats_sinks import Runner, read_records
from nats_sinks.config.load import config_from
from nats_sinks.errors import ConfigError
from nats_sinks.testing.server import NatsServer
from tests.consumer.credentials import self_signed
from tests.evidence.helpers import run
from tests.support.admit import MINIMAL
from tests.support.postgres_server import free_port
from tests.support.site import message, numbered
from tests.support.stores import FileSite

LOGIN = {"user": "custody", "password": "s3cret"}


@contextmanager
def site_on(tmp_path, config, **login):
    with NatsServer(tmp_path / "server", config=config) as server, FileSite(server, tmp_path) as site:
        site.login = login
        site.add_stream()
        yield site


def assert_stores(site, messages=None, **nats):
    site.configure(nats=nats)
    site.publish(messages := messages or numbered(3))
    run(site, "test-sink")
    asyncio.run(asyncio.wait_for(Runner(site.config).run(drain=True), 60))
    assert [each.delivery().body for each in read_records(site.config)] == [each.body for each in messages]
    assert site.consumer()["num_ack_pending"] == 0
    run(site, "status")


def test_a_server_that_wants_the_handshake_first(tmp_path):
    certificate, key = self_signed(tmp_path, "server")
    tls = {"tls_ca_file": str(certificate), "tls_handshake_first": True}
    with site_on(
        tmp_path, f'tls {{ cert_file: "{certificate}", key_file: "{key}", handshake_first: true }}', **tls
    ) as site:
        site.configure(nats={"tls_ca_file": str(certificate)})
        assert "tls_handshake_first" in run(site, "test-sink", code=1).output
        assert_stores(site, **tls)


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_websockets_and_addresses_with_commas(tmp_path, monkeypatch, scheme):
    certificate, key = self_signed(tmp_path, "server")
    tls = f'tls {{ cert_file: "{certificate}", key_file: "{key}" }}' if scheme == "wss" else "no_tls: true"
    with site_on(tmp_path, f'websocket {{ listen: "127.0.0.1:{(port := free_port())}", {tls} }}') as site:
        monkeypatch.setenv(
            "NATS_SINKS_NATS_URL", f"{scheme}://127.0.0.1:{free_port()}, {scheme.upper()}://127.0.0.1:{port}/"
        )
        messages = [*numbered(600), message(random.Random(1).randbytes(900_000))]
        assert_stores(site, messages, tls_ca_file=str(certificate) if scheme == "wss" else None)


@pytest.mark.parametrize(("allowed", "prefix"), [("_INBOX.custody.>", None), ("mine.in.>", "mine.in.>")])
def test_a_user_with_one_inbox_prefix_and_a_password_that_ends_in_a_line_break(tmp_path, monkeypatch, allowed, prefix):
    ours = f'{{user: custody, password: s3cret, permissions: {{subscribe: ["{allowed}"]}}}}'
    with site_on(
        tmp_path, f"authorization {{ users: [{{user: a, password: b}}, {ours}] }}", user="a", password="b"
    ) as site:
        monkeypatch.setenv("CUSTODY_PASSWORD", "s3cret\r\n")
        assert_stores(site, user="custody", password_env="CUSTODY_PASSWORD", inbox_prefix=prefix)


def test_jetstream_imported_from_another_account(tmp_path):
    accounts = """accounts {
      OWNER { jetstream: enabled, users: [{user: a, password: b}], exports: [
        {service: "$JS.API.>", response_type: stream}, {service: "$JS.ACK.>"}] }
      OURS { users: [{user: custody, password: s3cret}], imports: [
        {service: {account: OWNER, subject: "$JS.API.>"}, to: "JS.owner.API.>"},
        {service: {account: OWNER, subject: "$JS.ACK.>"}}] }
    }"""
    with site_on(tmp_path, accounts, user="a", password="b") as site:
        assert_stores(site, api_prefix="JS.owner.API", **LOGIN)


@pytest.mark.parametrize("url", ["nats://u:pass,word@host", "ws://a,nats://b", "http://a", "nats://a nats://b"])
def test_a_doubtful_address_is_refused_and_not_printed(url):
    with pytest.raises(ConfigError, match="nats") as raised:
        config_from(MINIMAL | {"nats": MINIMAL["nats"] | {"url": url}})
    assert "word@" not in str(raised.value)
