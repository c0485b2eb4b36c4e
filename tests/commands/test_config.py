import json
import os

import pytest
from click.testing import CliRunner

from nats_sinks import config_from
from nats_sinks.cli.main import main
from nats_sinks.config.load import load_config
from tests.support.admit import MINIMAL
from tests.support.site import shared_data

TOML = '[nats]\nstream = "EVENTS"\nconsumer = "custody"\n[sink]\ntype = "file"\ndirectory = "store"\n'


@pytest.fixture
def run(tmp_path):
    def run(command, text=None, name="config.json", **changes):
        settings = {key: {**MINIMAL.get(key, {}), **changes.get(key, {})} for key in MINIMAL | changes}
        (tmp_path / name).write_bytes(text or json.dumps(settings).encode())
        return CliRunner().invoke(main, [command, str(tmp_path / name)], catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"nats": {"pasword": "HUNTER2"}}, "nats.pasword: unknown key. Did you mean `password`?"),
        ({"custody": {}}, "custody: unknown key"),
        ({"nats": {"user": "u", "password": ["HUNTER2"]}}, "nats.password: "),
        ({"nats": {"password": "HUNTER2"}}, "user and password go together"),
        ({"nats": {"token": "HUNTER2", "token_env": "X"}}, "only one of token, token_env and token_file"),
        ({"nats": {"token_env": "NO_SUCH_VARIABLE"}}, "NO_SUCH_VARIABLE is not set"),
        ({"nats": {"token_file": "absent"}}, "Cannot read token_file"),
        ({"nats": {"url": "http://u:HUNTER2@127.0.0.1"}}, "nats.url: must be addresses"),
        ({"nats": {"stream": "a.b"}}, "nats.stream: must be a name"),
        ({"nats": {"subject": "a.>.b"}}, "nats.subject: must be a NATS subject"),
        ({"nats": {"tls_ca_file": "absent"}}, "nats.tls_ca_file: cannot be loaded"),
        ({"sink": {"type": "s3"}}, "sink.type: no sink is named `s3`. Use one of: file"),
        ({"sink": {"directory": ""}}, "sink.directory: must be a path"),
        ({"delivery": {"batch_size": 0}}, "delivery.batch_size: must be greater than or equal to 1"),
        ({"dead_letter": {"enabled": True}}, "dead_letter: set subject"),
        ({"nats": {"subject": "a.>"}, "dead_letter": {"subject": "a.b"}}, "inside the consumer's own filter"),
        ({"ledger": {"state_directory": "store/state"}}, "ledger.state_directory: is inside sink.directory"),
        ({"ledger": {"trusted_keys": ["HUNTER2"]}}, "ledger.trusted_keys[0]: must be the text of a public key"),
        ({"message_metadata": {"rules": [{}]}}, "message_metadata.rules[0].subject: is required"),
    ],
)
def test_an_error_names_the_key_and_shows_no_secret(run, changes, expected):
    result = run("validate", **changes)
    assert result.exit_code == 2
    assert expected in result.stderr and "HUNTER2" not in result.output


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        (b'{"nats": {},\n}', "config.json", "line"),
        (b'{"nats": {}, "nats": {}}', "config.json", "`nats` appears twice"),
        (b"[]", "config.json", "must hold one object"),
        (b"[" * 100_000, "config.json", "not valid JSON"),
        (b"[nats\n", "config.toml", "not valid TOML"),
        (TOML.encode("utf-16"), "config.toml", "Save it as UTF-8"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_says_why(run, text, name, expected):
    result = run("validate", text, name)
    assert result.exit_code == 2 and expected in result.stderr


def test_json_and_toml_as_windows_saves_them_give_the_same_config(run):
    saved = TOML.replace('"file"', '"File"').replace("\n", "\r\n").encode("utf-8-sig")
    assert json.loads(run("show-effective-config", saved, "CONFIG.TOML").stdout) == json.loads(
        run("show-effective-config").stdout
    )


def test_the_effective_config_has_defaults_and_overrides_but_no_secrets(run, monkeypatch, tmp_path):
    monkeypatch.setenv("NATS_SINKS_NATS_URL", "nats://u:HUNTER2@127.0.0.1:1")
    monkeypatch.setenv("NATS_SINKS_LOG_LEVEL", "debug")
    result = run("show-effective-config", nats={"token": "HUNTER2", "urls": ["nats://127.0.0.1:2"]})
    shown = json.loads(result.stdout)
    assert "HUNTER2" not in result.output and shown["nats"]["url"].endswith("@127.0.0.1:1")
    assert (shown["logging"]["level"], shown["sink"]["directory"]) == ("DEBUG", str(tmp_path / "store"))


def test_the_minimal_config_of_nats_sinks_is_valid(run):
    assert run("validate", (shared_data("nats-sinks-0.4.3") / "config-minimal-file.json").read_bytes()).exit_code == 0


@pytest.mark.parametrize("name", ["a.toml", "a.json"])
def test_init_writes_a_valid_config_and_a_private_key_and_never_overwrites(tmp_path, name):
    arguments = ["init", str(tmp_path / name), "--stream", "S"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert "state_directory" in (tmp_path / name).read_text()
    config = load_config(tmp_path / name)
    assert config.nats.stream == "S"
    assert os.stat(config.ledger.state_directory / "signing.key").st_mode & 0o777 == 0o600  # noqa: PTH116
    assert CliRunner().invoke(main, arguments).exit_code == 2


@pytest.mark.parametrize(("delivery", "size"), [({}, 2048), ({"batch_size": 4096}, 4096)])
def test_a_database_gets_smaller_batches_unless_told_otherwise(delivery, size):
    nats = {"url": "nats://127.0.0.1:1", "stream": "S", "consumer": "c"}
    config = config_from({"nats": nats, "sink": {"type": "postgres", "dsn": "dbname=x"}, "delivery": delivery})
    assert config.delivery.batch_size == size
