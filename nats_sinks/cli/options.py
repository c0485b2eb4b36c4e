"""Arguments and options that several commands share."""

import re
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from nats_sinks.admission.lineage import ID_FIELDS
from nats_sinks.audit.checkpoints import read_checkpoints
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.selection import Selection
from nats_sinks.common.logs import configure_logging
from nats_sinks.common.times import parse_age, parse_time
from nats_sinks.config.base import checked_pattern
from nats_sinks.config.load import load_config
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError
from nats_sinks.ledger.note import Verifier
from nats_sinks.records.record import Ref
from nats_sinks.store.contract import Store
from nats_sinks.store.state import read_public_keys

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
    text = re.sub(r"\s*UTC$", "Z", text.strip(), flags=re.IGNORECASE)
    try:
        return parse_time(text)
    except ValueError:
        return time.time_ns() - parse_age(text)


def _ref(text: str) -> Ref:
    log, index = text.strip().split(":")
    if not (index.isascii() and index.isdigit() and len(index) < 19):
        raise ValueError
    return Ref(log, int(index))


def _key(text: str) -> list[Verifier]:
    return [Verifier.parse(text)] if text.count("+") > 1 and not Path(text).exists() else read_public_keys(Path(text))


TIME = Parsed("time", _moment, "an ISO 8601 time such as 2027-01-31T08:00:00Z, or an age such as 15m or 7d")
REF = Parsed("record", _ref, "a record as other commands print it, such as 0001-9f3a1c2b7d4e:42")
KEY = Parsed("key", _key, "a public key: the file signing.pub, or the line in it")
SUBJECT = Parsed("subject", checked_pattern, "a NATS subject such as 'mission.*.track' or 'mission.>'")
TEXT = Parsed("text", lambda text: text.encode().decode(), "text in UTF-8")


CORE_FIELDS = (*ID_FIELDS, "message_id", "subject")


def checked_field(config: Config, field: str) -> str:
    if field.lower() in CORE_FIELDS:
        return field.lower()
    from nats_sinks.admission.profiles import Profiles  # Loading profiles would slow every other query.

    fields = Profiles(config.mission_metadata).lineage_fields()
    # People type a field as their events spell it: segmentId for segment_id.
    alike = [each for each in fields if each.replace("_", "").lower() == field.replace("_", "").lower()]
    if field not in fields and len(alike) != 1:
        raise click.BadParameter(f"use one of {', '.join(fields)}.", param_hint="--field")
    return field if field in fields else alike[0]


def with_config(function: Command) -> Command:
    """Adds the CONFIG argument, and passes the loaded config first."""

    @click.argument("config_file", metavar="CONFIG", type=click.Path(path_type=Path, readable=False))
    @wraps(function)
    def command(config_file: Path, **options: Any) -> None:
        config = load_config(config_file)
        configure_logging(config.logging.level, config.logging.format)
        click.get_current_context().meta["json_logs"] = config.logging.format == "json"
        function(config, **options)

    return command


def with_format(function: Command) -> Command:
    """Adds --format, and passes `as_json`."""
    return click.option(
        "--format",
        "as_json",
        type=click.Choice(["table", "json"], case_sensitive=False),
        default="table",
        callback=lambda ctx, param, value: value == "json",
        help="A table for people, or stable JSON for programs.",
    )(function)


def with_decrypt(function: Command) -> Command:
    """Adds --decrypt, and passes `keys`. It goes below `with_config`."""

    @click.option("--decrypt", is_flag=True, help="Read encrypted bodies, with the config's keys.")
    @wraps(function)
    def command(config: Config, decrypt: bool, **options: Any) -> None:
        function(config, keys=ReaderKeys(config, decrypt=decrypt), **options)

    return command


def with_public_keys(*, required: bool = False) -> Callable[[Command], Command]:
    """Adds --key, and passes `trusted`."""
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
    """Adds --checkpoint, and passes `checkpoints`: the notes in those files."""
    return click.option(
        "--checkpoint",
        "checkpoints",
        type=click.Path(path_type=Path),
        multiple=True,
        callback=lambda ctx, param, paths: [note for path in paths for note in read_checkpoints(path)],
        help="Prove that the store only grew since these saved heads. Repeatable.",
    )(function)


def require_some_key(store: Store, trusted: list[Verifier]) -> None:
    if store.logs() and not (trusted or store.state.trusted_keys()):
        raise ConfigError(f"There is no key in {store.state.directory} to verify with. Pass --key signing.pub.")


def with_time_range(function: Command) -> Command:
    """Adds --since, --until and --time, and passes `selection`."""

    @click.option("--since", type=TIME, help="From this time on: ISO 8601 (UTC if it has no zone), or an age like 2h.")
    @click.option("--until", type=TIME, help="Before this time.")
    @click.option(
        "--time",
        "clock",
        type=click.Choice(["created", "jetstream", "stored"], case_sensitive=False),
        default="created",
        show_default=True,
        help="The time that --since and --until test. `created` is the publisher's, else JetStream's.",
    )
    @wraps(function)
    def command(*arguments: Any, since: int | None, until: int | None, clock: Any, **options: Any) -> None:
        if since is not None and until is not None and since > until:
            raise click.UsageError("--since is after --until. Swap them.")
        function(*arguments, selection=Selection(since_ns=since, until_ns=until, clock=clock), **options)

    return command
