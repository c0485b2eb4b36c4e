import shlex
from pathlib import Path
from typing import Any

import click

from nats_sinks.cli.output import say
from nats_sinks.config.model import Config, default_state_directory
from nats_sinks.config.starter import write_starter
from nats_sinks.store.plugins import open_store

_DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("path", type=click.Path(path_type=Path), default="nats-sink.toml")
@click.option("--url", default="nats://127.0.0.1:4222", show_default=True, help="The NATS server.")
@click.option("--stream", default="MISSION", show_default=True, help="The JetStream stream to read.")
@click.option("--consumer", default="custody", show_default=True, help="A name for our durable consumer.")
@click.option("--subject", help="Store only these subjects.  [default: the whole stream]")
@click.option("--directory", type=_DIRECTORY, help="The file store.  [default: store, beside the config]")
@click.option("--state-directory", type=_DIRECTORY, help="For keys and checkpoints.  [default: under XDG_STATE_HOME]")
def command(path: Path, directory: Path | None, state_directory: Path | None, **nats: Any) -> None:
    """Write a starter config and make a signing key.

    PATH is nats-sink.toml unless given; a name that ends in .json gives JSON. Nothing is overwritten.

    \b
    Example:
      nats-sink init --url nats://127.0.0.1:4222 --stream MISSION
    """
    if path.is_dir():
        path /= "nats-sink.toml"
    state = (state_directory or default_state_directory()).absolute()
    sink = {"type": "file", "directory": str(directory.absolute()) if directory else "store", "compression": "zstd"}
    config = write_starter(path, {"nats": nats, "sink": sink, "ledger": {"state_directory": str(state)}})
    try:
        about_key = _make_key(config)
    except BaseException:
        path.unlink()  # Or the next attempt would be refused.
        raise
    for line in f"Wrote {path}.", *about_key, "", "Next:":
        say(line)
    for name in "test-sink", "run":
        say(f"  nats-sink {name} {shlex.quote(str(path))}")


def _make_key(config: Config) -> list[str]:
    with open_store(config) as store:
        if store.storage.logs() and not store.state.signer():
            return [f"Made no key, since {store.describe()} is already in use. Put its key at {store.state.key_file}."]
        store.state.ensure_signer()
        return [
            f"The signing key is {store.state.key_file}. Keep it secret, and back it up.",
            f"Auditors need only the public key, {store.state.public_key_file}.",
        ]
