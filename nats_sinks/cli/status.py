from itertools import chain
from typing import Any

import click

from nats_sinks.audit.report.wording import describe_standing
from nats_sinks.audit.status import status
from nats_sinks.cli.options import (
    require_config_file,
    with_each_store_to_read,
    with_format,
)
from nats_sinks.cli.output import plural, print_json, say
from nats_sinks.common.times import format_time
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError
from nats_sinks.store.store import Store

_LOSSES = {
    "missing": "missing",
    "possibly_missing": "possibly missing",
    "unknown_ends": "unknown end of a replaced stream",
    "passed_over": "passed over",
    "accepted": "accepted",
}


@click.command()
@with_each_store_to_read
@with_format
def command(store: Store, as_json: bool) -> None:
    """Show the backlog, the rate, counts by status and the last checkpoint.

    Exits 1 if the server or the store cannot be reached, if there is a loss that nobody has accepted, or if a
    witness has seen what the store no longer has.

    \b
    Example:
      nats-sink status nats-sink.toml
    """
    require_config_file(store.config, "the server to ask")
    found = status(store.config, store)
    if as_json:
        print_json(found)
    else:
        for label, text in _lines(store.config, store.describe(), found):
            say(f"{label:<12}{text}")
    if found["problems"]:
        raise CustodyError("\n".join(found["problems"]))


def _describe_lag(lag: dict[str, Any]) -> str:
    behind = f"{plural(lag['segments'], 'segment')} behind, for {lag['seconds']:,.0f} s"
    text = f"{lag['url']}: {behind if lag['segments'] else 'up to date'}"
    if lag["pending_erasures"]:
        text += f"; erasure pending in {plural(lag['pending_erasures'], 'object')}"
    return text


def _describe_losses(losses: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {_LOSSES[name]}" for name, count in losses.items() if count)


def _describe_source(source: dict[str, Any]) -> str:
    if source["backlog"] is None:
        return f"{source['source']}: not known"
    parts = [f"backlog {source['backlog']:,}", f"{source['messages_per_second']:,.0f} messages/s"]
    if source["lag_seconds"]:
        parts.append(f"at most {source['lag_seconds']:,.0f} s behind")
    if counts := source["counts"]:
        parts += [f"{counts['unacknowledged']:,} in hand", plural(counts["deliveries"], "delivery", "deliveries")]
    if lost := _describe_losses(source["losses"] or {}):
        parts.append(lost)
    return f"{source['source']}: {', '.join(parts)}"


def _lines(config: Config, place: str, found: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [("Source", f"stream {config.nats.stream}, consumer {config.nats.consumer}")]
    if config.sources:
        lines = [("Source", _describe_source(source)) for source in found["sources"]]
    if daemon := found["daemon"]:
        holding = f"; holding for the {' and '.join(daemon['holding'])} (its log says why)" if daemon["holding"] else ""
        lines.append(("Daemon", f"{daemon['state']}{holding}"))
    elif found["pulling"] is not None:
        lines.append(("Daemon", "pulling" if found["pulling"] else "none is pulling"))
    if found["backlog"] is not None:
        lines.append(("Backlog", plural(found["backlog"], "message")))
        lines.append(("Rate", f"{found['messages_per_second']:,.0f} messages/s"))
    losses = []
    if found["losses"]:
        none = "none" if found["backlog"] is not None else "none recorded"
        losses.append(("Losses", _describe_losses(found["losses"]) or none))
    if not config.stores:
        return lines + _store_lines(place, found, losses)
    stores = (_store_lines(f"{each['store']}: {each['place']}", each, []) for each in found["stores"])
    return [*lines, *losses, *chain.from_iterable(stores)]


def _store_lines(place: str, found: dict[str, Any], losses: list[tuple[str, str]]) -> list[tuple[str, str]]:
    lines = [("Store", place)]
    if space := found["space"]:
        lines.append(("Disk", f"{space['used_bytes'] / 1e6:,.1f} MB used, {space['free_bytes'] / 1e6:,.0f} MB free"))
    if lag := found["upload_lag"]:
        lines.append(("Uploads", _describe_lag(lag)))
    if found["counts"] is not None:
        lines.append(("Records", ", ".join(f"{count:,} {name}" for name, count in found["counts"].items())))
    lines += losses
    lines += (("Follower", _describe_follower(each)) for each in found["followers"] or ())
    lines += (("Witness", _describe_witness(each)) for each in found["witnesses"] or ())
    for head in found["checkpoints"] or ():
        when = f", committed {format_time(head['committed_at_ns'], 'seconds')}" if head["committed_at_ns"] else ""
        lines.append(("Checkpoint", f"log {head['log']}, {plural(head['size'], 'entry', 'entries')}{when}"))
    return lines


def _describe_witness(witness: dict[str, Any]) -> str:
    standing = describe_standing(witness["waiting_entries"], witness["waiting_seconds"])
    fault = f". {witness['fault']}" if witness["fault"] else ""
    return f"{witness['by']}: {'ROLLBACK' if witness['rollback'] else standing}{fault}"


def _describe_follower(lag: dict[str, Any]) -> str:
    behind = f"{plural(lag['lag_entries'], 'entry', 'entries')} and {lag['lag_seconds']:,.0f} s behind"
    refused = f"; {lag['refused']:,} refused (see `nats-sink followers CONFIG`)" if lag["refused"] else ""
    return f"{lag['name']} ({lag['type']}): {behind if lag['lag_entries'] else 'up to date'}{refused}"
