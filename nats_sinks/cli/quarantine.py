from collections.abc import Callable
from functools import wraps
from itertools import islice
from typing import Any

import click

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.lineage import MAX_LIMIT, redacted
from nats_sinks.audit.quarantine import Choice, summarize
from nats_sinks.audit.search import DAMAGED_CONTENT, Search, damaged_record
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.options import (
    REF,
    Parsed,
    with_decrypt,
    with_format,
    with_store,
    with_store_to_read,
)
from nats_sinks.cli.output import plural, print_json, print_table, progress_bar, say
from nats_sinks.cli.selecting import with_selection
from nats_sinks.cli.sweep import Emit, in_each_store
from nats_sinks.common.times import format_time
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.records.record import ANY_QUARANTINE, Ref
from nats_sinks.store.reader import VERIFY_ADVICE
from nats_sinks.store.store import Store
lazy from nats_sinks.daemon.replay import replay  # Listing needs neither admission nor NATS.

_WHICH = Parsed(
    "record",
    lambda text: REF.convert(text, None, None) if ":" in text else int(text.lstrip("#")),
    "a record or a stream sequence from `quarantine list`",
)


def _with_choice(function: Callable[..., None]) -> Callable[..., None]:
    @click.argument("which", nargs=-1, type=_WHICH, metavar="[RECORD]...")
    @click.option("--reason", "reasons", multiple=True, help="Only this reason. Repeatable.")
    @with_selection
    @wraps(function)
    def command(store: Store, which: Any, reasons: tuple[str, ...], selection: Selection, **options: Any) -> None:
        refs = tuple(each for each in which if isinstance(each, Ref))
        sequences = tuple(each for each in which if isinstance(each, int))
        selection = selection.narrowed("reason", [reason.lower() for reason in reasons])
        function(store, choice=Choice(selection, refs, sequences), **options)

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
@with_store_to_read
@_with_choice
@click.option("--limit", type=click.IntRange(0, MAX_LIMIT), default=20, show_default=True, help="Records to list.")
@with_format
def list_(store: Store, choice: Choice, limit: int, as_json: bool) -> None:
    """Count what is in quarantine by reason, and list the oldest."""
    with store.reader() as reader, progress_bar("Searching", store) as progress:
        search = Search(reader, ReaderKeys(store.config), progress)
        summary = summarize(search, choice, limit)
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary, limit, with_streams=bool(store.config.sources))
    search.require_complete()


def _print_summary(summary: dict[str, Any], limit: int, *, with_streams: bool) -> None:
    if summary["count"]:
        groups = [(each["reason"], each["count"], each["details"]) for each in summary["reasons"]]
        rows = [
            (reason if at == 0 else " ", count if at == 0 else " ", f"{detail['detail']} ({detail['count']})")
            for reason, count, details in groups
            for at, detail in enumerate(details)
        ]
        print_table(["reason", "count", "commonest details"], rows, max_cell=200)
        say()
        columns = {"record": "record", "stream_name": "stream", "stream_sequence": "sequence", "subject": "subject"}
        columns |= {"message_id": "message id", "reason": "reason"}
        if not with_streams:
            del columns["stream_name"]
        if any("store" in record for record in summary["records"]):
            columns["store"] = "store"
        print_table(list(columns.values()), [[record[name] for name in columns] for record in summary["records"]])
    more = f" The oldest {limit} are listed." if summary["has_more"] else ""
    say(f"{plural(summary['count'], 'message')} in quarantine.{more}")


@command.command()
@with_store_to_read
@click.argument("which", type=_WHICH, metavar="RECORD")
@click.option("--include-payload", is_flag=True, help="Show its headers and body too.")
@with_decrypt
@with_format
def show(store: Store, which: Ref | int, include_payload: bool, keys: ReaderKeys, as_json: bool) -> None:
    """Show one quarantined message."""
    with store.reader() as reader:
        records = reader.find("quarantine", ANY_QUARANTINE)  # Those that were replayed too.
        found = list(islice(((ref, each) for ref, each in records if which in (ref, each.stream_sequence)), 2))
        if len(found) != 1:
            cause = "Several quarantine records have the sequence" if found else "No quarantine record is"
            raise CustodyError(f"{cause} {which}. Take a record's name from `nats-sink quarantine list CONFIG`.")
        ref, record = found[0]
        shown: dict[str, Any] = redacted(reader, ref, record)
        shown["replayed"] = ref in Search(reader, keys).superseded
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
@with_store
@_with_choice
@click.option("--dry-run", is_flag=True, help="Say what would be admitted, and change nothing.")
@with_format
def replay_(store: Store, choice: Choice, dry_run: bool, as_json: bool) -> None:
    """Admit quarantined messages again, under today's config and profiles.

    With no RECORD or filter it tries them all. It is safe to repeat, and works while the daemon runs.
    """

    def replay_in(store: Store, emit: Emit) -> None:
        result = replay(store.config, store, choice, dry_run=dry_run)
        (emit if as_json else _print_replay)(result)
        if result["problems"]:
            left_out = "Records that are unverified or unreadable were left out."
            raise IntegrityError("\n".join([left_out, *result["problems"], f"{VERIFY_ADVICE}."]))

    in_each_store(store, replay_in, as_json=as_json)


def _print_replay(result: dict[str, Any]) -> None:
    if result["still_quarantined"]:
        rows = [(each["reason"], each["count"], each["detail"]) for each in result["still_quarantined"]]
        print_table(["still quarantined", "count", "detail"], rows, max_cell=200)
    admitted = f"{result['stored']:,} would be admitted" if result["dry_run"] else f"{result['stored']:,} stored"
    duplicates = f", {plural(result['duplicate'], 'duplicate')}" if result["duplicate"] else ""
    tried = plural(result["considered"], "message")
    say(f"Of {tried}: {admitted}{duplicates}, {result['quarantined']:,} still in quarantine.")
