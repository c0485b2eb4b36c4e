from typing import Any

import click

from nats_sinks.audit.erased import any_erased_within
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.lineage import MAX_LIMIT, page_of, parse_after, require_known_stores
from nats_sinks.audit.ordering import Order, Position
from nats_sinks.audit.search import After, Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.options import (
    Parsed,
    with_decrypt,
    with_format,
    with_store_to_read,
)
from nats_sinks.cli.output import plural, print_json, print_table, progress_bar, say
from nats_sinks.cli.selecting import with_scan, with_selection
from nats_sinks.common.times import format_time
from nats_sinks.store.store import Store

_AFTER = Parsed("record", parse_after, "a record as other commands print it, such as 0001-9f3a1c2b7d4e:42, or `next`")
_TIMES = {
    "created": "message_created_at_epoch_ns",
    "jetstream": "jetstream_timestamp_epoch_ns",
    "stored": "stored_at_epoch_ns",
}
_ERASED = "Some records of this period were erased. Nothing tells whether they would have matched."


@click.command()
@with_store_to_read
@with_selection
@click.option("--limit", type=click.IntRange(1, MAX_LIMIT), default=50, show_default=True, help="Records a page.")
@click.option("--after", type=_AFTER, help="Go on from where the last page ended.")
@click.option(
    "--order",
    type=click.Choice(["oldest", "newest"], case_sensitive=False),
    help="Which come first, by the clock of --time.  [default: the order of storing]",
)
@click.option("--count", is_flag=True, help="Print only how many records match.")
@with_scan
@click.option("--include-payload", is_flag=True, help="Show bodies too.")
@with_decrypt
@click.option("--dry-run", is_flag=True, help="Say how the store would be searched, and stop.")
@with_format
def command(
    store: Store,
    scan: bool,
    limit: int,
    after: After | Position,
    order: Order | None,
    count: bool,
    selection: Selection,
    include_payload: bool,
    keys: ReaderKeys,
    dry_run: bool,
    as_json: bool,
) -> None:
    """List the records that carry an id or a value, redacted.

    \b
    Examples:
      nats-sink query-lineage nats-sink.toml --field track_id --value TRACK-9001 --limit 25
      nats-sink query-lineage nats-sink.toml --where tenant=beta --where metadata.source.sensor_family=radar
      nats-sink query-lineage nats-sink.toml --field message_id --value evt-7 --include-payload --format json
      nats-sink query-lineage nats-sink.toml --subject 'mission.>' --order newest --time stored --limit 5
    """
    if selection.takes_all and not (order or count):
        raise click.UsageError("Say what to find: --where, --field with --value, --subject, --since or --until.")
    if dry_run:
        return _print_plan(store, selection, limit, scan=scan, as_json=as_json)
    if count and after:
        raise click.UsageError("--count counts the whole answer. Leave out --after.")
    if count:
        return _print_count(store, selection, keys, scan=scan)
    require_known_stores(store, after)
    with store.reader() as reader, progress_bar("Searching", store) as progress:
        search, with_bodies = Search(reader, keys, progress), include_payload or keys.decrypt
        page = page_of(
            search, selection, limit=limit, after=after, order=order, include_payload=with_bodies, use_index=not scan
        )
    print_json(page) if as_json else _print(page, selection.clock if order else "created")
    return search.require_complete()


def _print_count(store: Store, selection: Selection, keys: ReaderKeys, *, scan: bool) -> None:
    with store.reader() as reader, progress_bar("Counting", store) as progress:
        search = Search(reader, keys, progress)
        count = sum(1 for _ in records_of(search.select(selection, use_index=not scan)))
        if not count and any_erased_within(reader, selection):
            say(_ERASED, color="yellow", err=True)
    click.echo(count)
    search.require_complete()


def _print_plan(store: Store, selection: Selection, limit: int, *, scan: bool, as_json: bool) -> None:
    fields = [] if scan else selection.lineage_fields
    plan = "\n".join(map(store.storage.explain, fields)) or "Read every record, and compare."
    if as_json:
        print_json({"field": next(iter(fields), None), "limit": limit, "plan": plan})
    else:
        click.echo(plan)


def _print(page: dict[str, Any], clock: str) -> None:
    rows = [
        [
            format_time(record[_TIMES[clock]]),
            f"{record['stream_name']} #{record['stream_sequence']}",
            record["subject"],
            record["message_id"],
            record["classification"],
            record["status"] + (f" ({record['reason']})" if record["reason"] else ""),
            *([record["store"]] if "store" in record else []),
            *([bytes(record["payload_json"]).decode(errors="replace")] if page["payload_included"] else []),
        ]
        for record in page["records"]
    ]
    headings = [clock, "message", "subject", "message id", "classification", "status"]
    if rows and "store" in page["records"][0]:
        headings.append("store")
    if rows and page["payload_included"]:
        print_table([*headings, "payload"], rows, max_cell=2000)
    elif rows:
        print_table(headings, rows)
    more = f" There are more: add --after {page['next']}" if page["has_more"] else ""
    say(f"{plural(len(rows), 'record')}.{more}")
    if page.get("erased_in_window"):
        say(_ERASED, color="yellow")
