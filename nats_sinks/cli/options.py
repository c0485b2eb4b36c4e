"""Arguments and options that several commands share."""

import os
import time
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from nats_sinks.audit.checkpoints import read_checkpoints
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.common.logs import configure_logging
from nats_sinks.common.times import parse_age, parse_time
from nats_sinks.config.base import checked_pattern, read_text
from nats_sinks.config.load import config_of_directory, load_config
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError
from nats_sinks.ledger.attestation import Attester, WitnessKey
from nats_sinks.ledger.note import Verifier
from nats_sinks.records.record import Ref
from nats_sinks.store.plugins import open_store
from nats_sinks.store.several import despite_outages
from nats_sinks.store.state import read_public_keys
from nats_sinks.store.store import Store
lazy from nats_sinks.ledger.timestamp import TimestampAuthority

Command = Callable[..., None]


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A value that a function reads, raising ValueError if it cannot."""

    def __init__(self, name: str, parse: Callable[[str], Any], expected: str) -> None:
        self.name, self._parse, self._expected = name, parse, expected

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError:
            self.fail(f"give {self._expected}.", param, ctx)


def _moment(text: str) -> int:
    try:
        return parse_time(text)
    except ValueError:
        return time.time_ns() - parse_age(text)


def _words(text: str) -> str:
    if not 0 < len(text.strip().encode()) <= 2000:
        raise ValueError
    return text.strip()


def _key(text: str) -> list[Verifier]:
    return [Verifier.parse(text)] if text.count("+") > 1 and not Path(text).exists() else read_public_keys(Path(text))


def _witness_keys(text: str) -> list[Attester]:
    is_key = text.count("+") > 1 and not os.path.exists(text)  # noqa: PTH110
    lines = [text] if is_key else read_text(Path(text), "the witness's key").split() or [""]
    return [WitnessKey.parse(line) for line in lines]


def _authority(path: str) -> Attester:
    return TimestampAuthority(read_text(Path(path), "the certificates").encode())


def _rate(text: str) -> float:
    if not 1e-6 <= (rate := float(text)) <= 10**9:
        raise ValueError
    return rate


RATE = Parsed("number", _rate, "a number above 0, such as 200 or 0.5")
TIME = Parsed("time", _moment, "an ISO 8601 time such as 2027-01-31T08:00:00Z, or an age such as 15m or 7d")
REF = Parsed("record", Ref.parse, "a record as other commands print it, such as 0001-9f3a1c2b7d4e:42")
KEY = Parsed("key", _key, "a public key: the file signing.pub, or the line in it")
SUBJECT = Parsed("subject", checked_pattern, "a NATS subject such as 'mission.*.track' or 'mission.>'")
TEXT = Parsed("text", lambda text: text.encode().decode(), "text in UTF-8")
WORDS = Parsed("text", _words, "some text, of up to 2,000 bytes")


def with_config(function: Command, *, or_directory: bool = False) -> Command:
    """Add the CONFIG argument, and pass the loaded config first."""

    @click.argument("config_file", metavar="CONFIG", type=click.Path(path_type=Path, readable=False))
    @wraps(function)
    def command(config_file: Path, **options: Any) -> None:
        is_directory = or_directory and config_file.is_dir()
        config = config_of_directory(config_file) if is_directory else load_config(config_file)
        configure_logging(config.logging.level, config.logging.format)
        click.get_current_context().meta["json_logs"] = config.logging.format == "json"
        function(config, **options)

    return command


def require_config_file(config: Config, needed: str) -> None:
    if config.is_made_up:
        raise click.BadParameter(f"a directory does not give {needed}. Name a config file.", param_hint="CONFIG")


with_store_name = click.option(
    "--store",
    "store_name",
    type=TEXT,
    metavar="NAME",
    help="One store or replica; [sink] is `default`.  [default: all]",
)


def chosen(config: Config, name: str | None) -> Config:
    """Narrow the config to what --store names."""
    if name is None:
        return config
    names = [*config.store_names, *config.replica_names]
    if name.strip().lower() not in names:
        raise click.BadParameter(f"use one of: {', '.join(names)}.", param_hint="--store")
    return config.for_store(name.strip().lower())


def was_store_named() -> bool:
    return click.get_current_context().params["store_name"] is not None


def _with_open_store(function: Command, *, writes: bool) -> Command:
    @partial(with_config, or_directory=not writes)
    @with_store_name
    @wraps(function)
    def command(config: Config, store_name: str | None, **options: Any) -> None:
        config = chosen(config, store_name)
        if writes and config.is_replica:
            advice = "To make it the store, put its place in that store's section, and run `recover --moved`"
            problem = f"{config.store_name} is a replica, which is only read. {advice}."
            raise click.BadParameter(problem, param_hint="--store")
        with open_store(config, copy=config.is_replica) as store:
            function(store, **options)

    return command


def with_store(function: Command) -> Command:
    """Add the CONFIG argument and --store, and pass the open store first. Several are the `members` of one."""
    return _with_open_store(function, writes=True)


def with_each_store_to_read(function: Command) -> Command:
    """Do as `with_store`, and add --key and --copy, which say what the store is checked against.

    CONFIG may also be a file store's directory.
    """

    @with_public_keys()
    @click.option("--copy", "is_copy", is_flag=True, help="This is a copy, so it may be behind the state directory.")
    @wraps(function)
    def command(store: Store, trusted: list[Verifier], is_copy: bool, **options: Any) -> None:
        store.keys, store.is_copy = trusted, is_copy or store.is_copy
        function(store, **options)

    return _with_open_store(command, writes=False)


def with_store_to_read(function: Command) -> Command:
    """Do as `with_each_store_to_read`, to read all as one. A store that is out of reach fails it at the end."""

    @with_each_store_to_read
    @wraps(function)
    def command(store: Store, **options: Any) -> None:
        with despite_outages(store) as reached:
            function(reached, **options)

    return command


def with_format(function: Command) -> Command:
    """Add --format, and pass `as_json`."""
    return click.option(
        "--format",
        "as_json",
        type=click.Choice(["table", "json"], case_sensitive=False),
        default="table",
        callback=lambda ctx, param, value: value == "json",
        help="A table for people, or stable JSON for programs.",
    )(function)


def with_decrypt(function: Command) -> Command:
    """Add --decrypt, and pass `keys`. It goes below `with_store`."""

    @click.option("--decrypt", is_flag=True, help="Read encrypted bodies, with the config's keys.")
    @wraps(function)
    def command(store: Store, decrypt: bool, **options: Any) -> None:
        if decrypt:
            require_config_file(store.config, "the keys to decrypt with")
        function(store, keys=ReaderKeys(store.config, decrypt=decrypt), **options)

    return command


def with_public_keys(*, required: bool = False) -> Callable[[Command], Command]:
    """Add --key, and pass `trusted`."""
    return click.option(
        "--key",
        "trusted",
        type=KEY,
        multiple=True,
        required=required,
        callback=lambda ctx, param, files: [key for keys in files for key in keys],
        help="Trust only this public key: its text, or a file with one a line. Repeatable.",
    )


def with_checkpoints(function: Command) -> Command:
    """Add --checkpoint, and pass `checkpoints`: the notes in those files."""
    return click.option(
        "--checkpoint",
        "checkpoints",
        type=click.Path(path_type=Path),
        multiple=True,
        callback=lambda ctx, param, paths: [note for path in paths for note in read_checkpoints(path)],
        help="Prove that the store only grew since these saved heads. Repeatable.",
    )(function)


def with_attesters(function: Command) -> Command:
    """Add --witness and --tsa-ca, and pass `required`."""

    @click.option(
        "--witness",
        "witnesses",
        type=Parsed("key", _witness_keys, "the key that the witness cosigns with, its `vkey`, or a file with it"),
        multiple=True,
        help="Require this witness's cosignature: its key, or a file with one a line. Repeatable.",
    )
    @click.option(
        "--tsa-ca",
        "authority",
        type=Parsed("file", _authority, "a file with the authority's root certificate, in PEM"),
        help="Require a timestamp by an authority under a root certificate of this file.",
    )
    @wraps(function)
    def command(*given: Any, witnesses: list[list[Attester]], authority: Attester | None, **options: Any) -> None:
        keys = {str(key): key for keys in witnesses for key in keys}
        function(*given, required=[*keys.values(), *filter(None, [authority])], **options)

    return command


def require_some_key(store: Store) -> None:
    if store.storage.logs() and not store.trusted_keys():
        raise ConfigError(f"There is no key in {store.state.directory} to verify with. Pass --key signing.pub.")


def require_place_for(output: Path | None, store: Store, *, makes_parents: bool = False) -> None:
    """Refuse a misplaced --output at once, and not after a long read."""
    if output is None:
        return
    if str(output) == "-":
        raise click.UsageError("--output takes the name of a new file, and `-` is not stdout here.")
    if not (makes_parents or output.parent.is_dir()):
        raise click.UsageError(f"Give --output a new file in a directory that exists. {output.parent} is not one.")
    folders = list(map(str, output.resolve().parents))
    if any(member.storage.is_at(folder) for member in store.members for folder in folders):
        raise click.UsageError(f"{output} is inside the store, where no erasure would reach it. Write it elsewhere.")
