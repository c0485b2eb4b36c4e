"""The config that `init` and `demo` write."""

import os
from pathlib import Path
from typing import Any

import orjson

from nats_sinks.common.durable import open_private
from nats_sinks.config.load import config_from
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError

_COMMENTS = {
    "nats": "The stream must exist. The consumer is made on the first run.\n"
    "# To log in, add creds_file, nkey_seed_file, token_env, or user and password_env; for TLS, tls_ca_file.",
    "sink": "Relative paths start at this file's directory.",
    "ledger": "Holds the signing key and the last checkpoint. Back it up apart from the store.",
    "dead_letter": "Rejected messages are published here too, besides being quarantined.",
}


def write_starter(path: Path, sections: dict[str, dict[str, Any]]) -> Config:
    """Check the sections, then write them as JSON or commented TOML, by the file's name. Never overwrites."""
    sections = {name: {k: v for k, v in keys.items() if v is not None} for name, keys in sections.items()}
    config = config_from(sections, path.absolute().parent)
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists, and is left as it is. Name a new file.")
    is_json = path.suffix.lower() == ".json"
    try:
        text = orjson.dumps(sections, option=orjson.OPT_INDENT_2).decode() if is_json else _toml(sections)
    except orjson.JSONEncodeError:
        raise ConfigError(f"{path} cannot hold a directory whose name is not UTF-8. Choose another.") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "x", encoding="utf-8", opener=open_private) as file:
        file.write(text + "\n")
    return config


def _toml(sections: dict[str, dict[str, Any]]) -> str:
    # A JSON string is a TOML string too.
    return "\n\n".join(
        "\n".join(
            [
                f"# {_COMMENTS[name]}",
                f"[{name}]",
                *(f"{k} = {orjson.dumps(v).decode()}" for k, v in keys.items()),
            ]
        )
        for name, keys in sections.items()
    )
