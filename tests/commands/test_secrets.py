"""A secret is never printed, whatever characters it has and wherever it was pasted."""

import json
import re
from urllib.parse import quote

import pytest
from click.testing import CliRunner

from nats_sinks.cli.main import main
from nats_sinks.config.base import REDACTED, redact_url
from nats_sinks.testing.server import NatsServer
from tests.support.site import numbered
from tests.support.stores import FileSite

PASSWORDS = [f"Front{middle}Back" for middle in ("/", "@", "#", "?", "/x?y=z@", "://", "[", "%", " ", "é:")]
NATS = {"url": "nats://127.0.0.1:1", "stream": "S", "consumer": "c"}
FILES = {"type": "file", "directory": "store"}
POSTGRES = {"type": "postgres", "dsn": "host=127.0.0.1 port=1"}
ORACLE = {"type": "oracle", "dsn": "127.0.0.1:1/X", "user": "u"}


@pytest.fixture
def run(tmp_path):
    def run(command, nats=None, sink=FILES, **sections):
        (path := tmp_path / "config.json").write_text(
            json.dumps({"nats": NATS | (nats or {}), "sink": sink, **sections})
        )
        return CliRunner().invoke(main, [command, str(path)], catch_exceptions=False)

    return run


def assert_hidden(text):
    assert "front" not in text.lower() and "back" not in re.sub("backoff|backlog", "", text.lower()), text


@pytest.mark.parametrize("password", PASSWORDS)
def test_a_password_in_a_url_is_redacted(run, password):
    sink = POSTGRES | {"dsn": f"postgresql://u:{password}@127.0.0.1:1/db?application_name=a@b"}
    result = run("show-effective-config", {"url": f"u:{password}@127.0.0.1:1"}, sink)
    assert_hidden(result.output)
    shown = json.loads(result.stdout)
    assert shown["nats"]["url"] == f"nats://{REDACTED}@127.0.0.1:1"
    assert {"host=127.0.0.1", "dbname=db", "application_name=a@b"} < set(shown["sink"]["dsn"].split())


@pytest.mark.parametrize(
    "sink",
    [
        POSTGRES | {"dsn": "postgresql://127.0.0.1:1?password=Front@Back"},
        POSTGRES | {"dsn": "postgresql://u:Front/db"},
        POSTGRES | {"dsn": "dbname=postgresql://u:Front@127.0.0.1/db"},
        POSTGRES | {"dsn": "host=u:Front@127.0.0.1"},
        ORACLE | {"dsn": "u/Front/Back@127.0.0.1:1/X"},
        ORACLE | {"dsn": "127.0.0.1:1/X?wallet_password=Front"},
        ORACLE | {"user": "u/Front"},
    ],
    ids=range(7),
)
def test_a_password_in_the_wrong_part_of_a_login_is_not_shown(run, sink):
    assert_hidden(run("show-effective-config", sink=sink).output)


@pytest.mark.parametrize("secret", ["Front/Back+1=", "FRONT2BACK", "front.back1"])
@pytest.mark.parametrize(
    "place",
    [
        lambda secret: {"nats": {"token_env": secret}},
        lambda secret: {"nats": {"token_file": secret}},
        lambda secret: {"nats": {"nkey_seed_file": secret}},
        lambda secret: {"nats": {"creds_file": secret}},
        lambda secret: {"sink": POSTGRES | {"password_env": secret}},
        lambda secret: {"sink": ORACLE | {"wallet_password_file": secret}},
        lambda secret: {"encryption": {"rules": [{"subject": ">", "key_id": "k", "key_b64_env": secret}]}},
    ],
    ids=range(7),
)
def test_a_secret_in_place_of_its_variable_or_file_is_not_shown(run, place, secret):
    shown, checked = run("show-effective-config", **place(secret)), run("validate", **place(secret))
    assert (shown.exit_code, checked.exit_code) == (0, 2)
    assert_hidden(shown.output + checked.output)


def test_the_names_of_variables_and_files_are_shown(run, tmp_path, monkeypatch):
    monkeypatch.setenv("token", "x")
    (tmp_path / "pass").write_text("x")
    named = {"token_env": ["token", "UNSET_KEY_B64"], "token_file": ["pass", "absent.txt", "/run/secrets/absent"]}
    for key, names in named.items():
        for name in names:
            assert json.loads(run("show-effective-config", {key: name}).stdout)["nats"][key].endswith(name)


@pytest.mark.parametrize("url", ["https://h/p?token=Front", "https://h?token=Front@Back", "https://u:Front?Back@h"])
def test_a_query_is_redacted(url):
    assert_hidden(redact_url(url))


def test_postgresql_logs_in_with_such_a_password_and_reports_a_wrong_one_without_it(postgres_site):
    site, password = postgres_site, "Front/?#@%Back"
    role = site.table.lower()
    site.database.server.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{password}'; GRANT ALL ON SCHEMA public TO {role}")
    address = f"127.0.0.1:{site.database.port}/postgres"
    for spelling in password, quote(password, safe=""):
        site.configure(sink={"dsn": f"postgresql://{role}:{spelling}@{address}", "password": None})
        assert_hidden(site.drain(numbered(1)).stderr + site.cli("status").stdout)
    site.configure(sink={"dsn": f"postgresql://{role}:{password}x@{address}"})
    failed = site.cli("test-sink", code=1)
    assert address in failed.stdout + failed.stderr
    assert_hidden(failed.stdout + failed.stderr)


def test_nats_logs_in_with_such_a_password(tmp_path):
    password = "12/Front?#@Back"
    with (
        NatsServer(tmp_path / "server", config=f'authorization {{ user: u, password: "{password}" }}') as server,
        FileSite(server, tmp_path) as site,
    ):
        site.login = {"user": "u", "password": password}
        site.add_stream()
        site.configure(nats={"url": f"nats://u:{password}@127.0.0.1:{server.port}"})
        assert_hidden(site.drain(numbered(1)).stderr)
        assert site.wire() == numbered(1)
