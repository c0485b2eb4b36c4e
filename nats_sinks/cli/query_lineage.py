from typing import Any

import click

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.lineage import MAX_LIMIT, query_lineage
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.options import (
    CORE_FIELDS,
    REF,
    TEXT,
    checked_field,
    with_config,
    with_decrypt,
    with_format,
    with_time_range,
)
from nats_sinks.cli.output import plural, print_json, print_table, say
from nats_sinks.common.times import format_time
from nats_sinks.config.model import Config
from nats_sinks.records.record import Ref
from nats_sinks.store.plugins import open_store


@click.command()
@with_config
@click.option("--field", required=True, help=f"{', '.join(CORE_FIELDS)}, or a field that a profile declares.")
@click.option("--value", required=True, type=TEXT, help="The exact value.")
@click.option("--limit", type=click.IntRange(1, MAX_LIMIT), default=50, show_default=True, help="Records a page.")
@click.option("--after", type=REF, help="Go on from where the last page ended.")
@with_time_range
@click.option("--include-payload", is_flag=True, help="Show bodies too.")
@with_decrypt
@click.option("--dry-run", is_flag=True, help="Say how the store would be searched, and stop.")
@with_format
def command(
    config: Config,
    field: str,
    value: str,
    limit: int,
    after: Ref | None,
    selection: Selection,
    include_payload: bool,
    keys: ReaderKeys,
    dry_run: bool,
    as_json: bool,
) -> None:
    """List the records that carry an id, oldest first, redacted.

    \b
    Examples:
      nats-sink query-lineage nats-sink.toml --field track_id --value TRACK-9001 --limit 25
      nats-sink query-lineage nats-sink.toml --field message_id --value evt-7 --include-payload --format json
    """
    field = checked_field(config, field)
    with open_store(config) as store:
        if dry_run:
            plan = store.explain_find(field)
            return print_json({"field": field, "limit": limit, "plan": plan}) if as_json else click.echo(plan)
        if field not in CORE_FIELDS:
            keys.warn_if_blind(store)
        page = query_lineage(
            store,
            field,
            value,
            limit=limit,
            selection=selection,
            after=after,
            include_payload=include_payload or keys.decrypt,
            keys=keys,
        )
    return print_json(page) if as_json else _print(page)


def _print(page: dict[str, Any]) -> None:
    rows = [
        [
            format_time(record["message_created_at_epoch_ns"]),
            f"{record['stream_name']} #{record['stream_sequence']}",
            record["subject"],
            record["message_id"],
            record["classification"],
            record["status"] + (f" ({record['reason']})" if record["reason"] else ""),
            *([bytes(record["payload_json"]).decode(errors="replace")] if page["payload_included"] else []),
        ]
        for record in page["records"]
    ]
    headings = ["created", "message", "subject", "message id", "classification", "status"]
    if rows:
        print_table(
            headings + ["payload"] * page["payload_included"],
            rows,
            max_cell=2000 if page["payload_included"] else 120,
        )
    more = f" There are more: add --after {page['next']}" if page["has_more"] else ""
    say(f"{plural(len(rows), 'record')}.{more}")
