from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from itertools import islice
from typing import Any

import click

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.lineage import MAX_LIMIT, redacted
from nats_sinks.audit.quarantine import Choice, quarantined, replayed, summarize
from nats_sinks.audit.selection import DAMAGED_CONTENT, Selection, damaged_record
from nats_sinks.cli.options import REF, SUBJECT, Parsed, with_config, with_decrypt, with_format, with_time_range
from nats_sinks.cli.output import plural, print_json, print_table, say
from nats_sinks.common.times import format_time
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.records.record import Ref
from nats_sinks.store.plugins import open_store

_WHICH = Parsed(
    "record",
    lambda text: REF.convert(text, None, None) if ":" in text else int(text.lstrip("#")),
    "a record or a stream sequence from `quarantine list`",
)


def _named(which: tuple[Ref | int, ...]) -> Choice:
    refs = tuple(each for each in which if isinstance(each, Ref))
    return Choice(records=refs, sequences=tuple(each for each in which if isinstance(each, int)))


def _with_choice(function: Callable[..., None]) -> Callable[..., None]:
    @click.argument("which", nargs=-1, type=_WHICH, metavar="[RECORD]...")
    @click.option("--reason", "reasons", multiple=True, help="Only this reason. Repeatable.")
    @click.option("--subject", type=SUBJECT, help="Only these subjects, with NATS wildcards.")
    @with_time_range
    @wraps(function)
    def command(
        config: Config, which: Any, reasons: tuple[str, ...], subject: str | None, selection: Selection, **options: Any
    ) -> None:
        narrowed = {"reasons": tuple(map(str.lower, reasons)), "selection": replace(selection, subject=subject)}
        function(config, choice=replace(_named(which), **narrowed), **options)  # type: ignore[arg-type]

    return command


@click.group()
def command() -> None:
    """See what was rejected and why, and admit it again after a fix.

    A RECORD is a name from `list`, such as 0001-9f3a1c2b7d4e:42, or a stream sequence.

    \b
    Examples:
      nats-sink quarantine list nats-sink.toml
      nats-sink quarantine show nats-sink.toml 42 --include-payload
      nats-sink quarantine replay nats-sink.toml --reason profile_invalid --dry-run
    """


@command.command("list")
@with_config
@_with_choice
@click.option("--limit", type=click.IntRange(0, MAX_LIMIT), default=20, show_default=True, help="Records to list.")
@with_format
def list_(config: Config, choice: Choice, limit: int, as_json: bool) -> None:
    """Count what is in quarantine by reason, and list the oldest."""
    with open_store(config) as store:
        summary = summarize(store, choice, limit)
    if as_json:
        return print_json(summary)
    if summary["count"]:
        groups = [(each["reason"], each["count"], each["details"]) for each in summary["reasons"]]
        rows = [
            (reason if at == 0 else " ", count if at == 0 else " ", f"{detail['detail']} ({detail['count']})")
            for reason, count, details in groups
            for at, detail in enumerate(details)
        ]
        print_table(["reason", "count", "commonest details"], rows, max_cell=200)
        say()
        columns = ("record", "stream_sequence", "subject", "message_id", "reason")
        rows_ = [[record[column] for column in columns] for record in summary["records"]]
        print_table(["record", "sequence", "subject", "message id", "reason"], rows_)
    more = f" The oldest {limit} are listed." * summary["has_more"]
    return say(f"{plural(summary['count'], 'message')} in quarantine.{more}")


@command.command()
@with_config
@click.argument("which", type=_WHICH, metavar="RECORD")
@click.option("--include-payload", is_flag=True, help="Show its headers and body too.")
@with_decrypt
@with_format
def show(config: Config, which: Ref | int, include_payload: bool, keys: ReaderKeys, as_json: bool) -> None:
    """Show one quarantined message."""
    with open_store(config) as store:
        found = list(islice(quarantined(store, _named((which,)), set()), 2))
        if len(found) != 1:
            cause = "Several quarantine records have the sequence" if found else "No quarantine record is"
            raise CustodyError(f"{cause} {which}. Take a record's name from `nats-sink quarantine list CONFIG`.")
        ref, record = found[0]
        shown: dict[str, Any] = redacted(ref, record) | {"replayed": ref in replayed(store)}
    if include_payload or keys.decrypt:
        try:
            shown["headers"] = record.delivery().headers.decode(errors="backslashreplace")
            shown["payload_json"] = keys.readable(record).payload
        except DAMAGED_CONTENT:
            raise damaged_record(record) from None
    if as_json:
        return print_json(shown)
    for name, value in shown.items():
        if name.endswith("_epoch_ns"):
            name, value = name.removesuffix("_epoch_ns"), format_time(value)
        elif name == "payload_json":
            name, value = "payload", bytes(value).decode(errors="replace")
        for line in value.strip().split("\r\n") if name == "headers" else [value] if value else []:
            say(f"{name:<26}{', '.join(line) if isinstance(line, list | tuple) else line}")
    return None


@command.command("replay")
@with_config
@_with_choice
@click.option("--dry-run", is_flag=True, help="Say what would be admitted, and change nothing.")
@with_format
def replay_(config: Config, choice: Choice, dry_run: bool, as_json: bool) -> None:
    """Admit quarantined messages again, under today's config and profiles.

    With no RECORD or filter it tries them all. It is safe to repeat, and works while the daemon runs.
    """
    from nats_sinks.daemon.replay import replay  # Listing needs neither admission nor NATS.

    with open_store(config) as store:
        result = replay(config, store, choice, dry_run=dry_run)
    if as_json:
        print_json(result)
    else:
        _print_replay(result)
    if result["unverified"]:
        count = plural(result["unverified"], "record")
        raise IntegrityError(f"Left out {count} that could not be verified. `nats-sink verify CONFIG` says why.")


def _print_replay(result: dict[str, Any]) -> None:
    if result["still_quarantined"]:
        rows = [(each["reason"], each["count"], each["detail"]) for each in result["still_quarantined"]]
        print_table(["still quarantined", "count", "detail"], rows, max_cell=200)
    admitted = f"{result['stored']:,} would be admitted" if result["dry_run"] else f"{result['stored']:,} stored"
    duplicates = f", {plural(result['duplicate'], 'duplicate')}" if result["duplicate"] else ""
    tried = plural(result["considered"], "message")
    say(f"Of {tried}: {admitted}{duplicates}, {result['quarantined']:,} still in quarantine.")
