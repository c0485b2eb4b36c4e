import time

import click
import msgspec

from nats_sinks.audit.holds import Scope, add_hold, all_holds, release_hold
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.selection import require_logs
from nats_sinks.cli.options import SUBJECT, TEXT, Parsed, checked_field, with_config, with_format
from nats_sinks.cli.output import print_json, print_table, say
from nats_sinks.common.times import format_time, parse_duration, parse_time
from nats_sinks.config.model import Config
from nats_sinks.store.digest_key import read_digest_key, refuse_other_key
from nats_sinks.store.plugins import open_store


def _expiry(text: str) -> int:
    try:
        at_ns = parse_time(text.strip())
    except ValueError:
        at_ns = time.time_ns() + parse_duration(text)
    if not time.time_ns() < at_ns < 2**63:
        raise ValueError
    return at_ns


def _words(text: str) -> str:
    if not 0 < len(text.strip().encode()) <= 2000:
        raise ValueError
    return text.strip()


_EXPIRY = Parsed("time", _expiry, "a future ISO 8601 time such as 2030-01-31, or a length such as 90d")
_WORDS = Parsed("text", _words, "some text, of up to 2,000 bytes")


@click.group()
def command() -> None:
    """Keep records from retention, for a stated authority and reason.

    \b
    Examples:
      nats-sink hold add nats-sink.toml --field track_id --value TRACK-9001 --authority "Case 7" --reason Inquiry
      nats-sink hold list nats-sink.toml
      nats-sink hold release nats-sink.toml hold-1a2b3c4d --authority "Case 7" --reason Closed
    """


@command.command()
@with_config
@click.option("--subject", type=SUBJECT, help="Hold these subjects. '>' holds everything.")
@click.option("--classification", type=_WORDS, help="Hold this classification.")
@click.option("--field", help="With --value: hold the records that `query-lineage` would list.")
@click.option("--value", type=TEXT)
@click.option("--authority", required=True, type=_WORDS, help="Who or what orders the hold.")
@click.option("--reason", required=True, type=_WORDS)
@click.option("--expires", type=_EXPIRY, help="When it ends by itself.  [default: never]")
@with_format
def add(
    config: Config,
    subject: str | None,
    classification: str | None,
    field: str | None,
    value: str | None,
    authority: str,
    reason: str,
    expires: int | None,
    as_json: bool,
) -> None:
    """Place a hold on all records, present and future, that match every option given."""
    if (field is None) != (value is None) or not (subject or classification or field):
        raise click.UsageError("Say what to hold: --subject, --classification, or --field with --value.")
    scope = Scope(subject, classification, field and checked_field(config, field))
    with open_store(config) as store:
        require_logs(store)
        if value is not None:
            refuse_other_key(store, read_digest_key(config))  # Or the hold would miss encrypted records.
            scope.values = ReaderKeys(config).spellings(value)
        hold_id = add_hold(store, scope, authority, reason, expires)
    print_json({"id": hold_id}) if as_json else say(f"Placed {hold_id} on {scope.describe()}.")


@command.command("list")
@with_config
@with_format
def list_(config: Config, as_json: bool) -> None:
    """List all holds, also those that are released or have expired."""
    with open_store(config) as store:
        require_logs(store)
        holds, now_ns = all_holds(store), time.time_ns()
    if as_json:
        return print_json({"holds": [msgspec.to_builtins(hold) | {"state": hold.state(now_ns)} for hold in holds]})
    rows = [
        [
            hold.id,
            hold.state(now_ns),
            hold.scope.describe(),
            hold.authority,
            hold.reason,
            *(at_ns and format_time(at_ns, "seconds") for at_ns in (hold.placed_at_ns, hold.expires_at_ns)),
        ]
        for hold in holds
    ]
    headings = ["id", "state", "scope", "authority", "reason", "placed", "expires"]
    return print_table(headings, rows) if rows else say("No hold was ever placed.")


@command.command()
@with_config
@click.argument("hold_id", metavar="ID")
@click.option("--authority", required=True, type=_WORDS, help="Who or what ends the hold.")
@click.option("--reason", type=_WORDS)
def release(config: Config, hold_id: str, authority: str, reason: str | None) -> None:
    """End a hold. The next `retention apply` may erase what it kept."""
    with open_store(config) as store:
        require_logs(store)
        released = release_hold(store, hold_id.strip().lower(), authority, reason)
    say(f"Released {hold_id}." if released else f"{hold_id} was released already.")
