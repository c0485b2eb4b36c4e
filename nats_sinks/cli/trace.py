from typing import Any

import click

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.search import Search
from nats_sinks.audit.trace import Tracer
from nats_sinks.cli.options import (
    REF,
    TEXT,
    with_decrypt,
    with_format,
    with_store_to_read,
)
from nats_sinks.cli.output import plural, print_json, say
from nats_sinks.common.text import printable
from nats_sinks.common.times import format_time
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Record, Ref, decode_entry
from nats_sinks.store.digest_key import is_stores_key
from nats_sinks.store.store import Store

_MARKS = {"repeated": "shown elsewhere", "truncated": "has more"}


@click.command()
@with_store_to_read
@click.option("--message-id", type=TEXT, help="Start at the event with this id.")
@click.option("--record", type=REF, help="Start at this record.")
@click.option("--depth", type=click.IntRange(1, 100), default=20, show_default=True, help="Steps in each direction.")
@click.option("--limit", type=click.IntRange(1, 10_000), default=200, show_default=True, help="Events in all.")
@with_decrypt
@with_format
def command(
    store: Store, message_id: str | None, record: Ref | None, depth: int, limit: int, keys: ReaderKeys, as_json: bool
) -> None:
    """Walk from one event to its causes, inputs and effects.

    \b
    Example:
      nats-sink trace nats-sink.toml --message-id evt-7
    """
    if (message_id is None) == (record is None):
        raise click.UsageError("Give either --message-id or --record.")
    with store.reader() as reader:
        tracer = Tracer(store.config, Search(reader, keys))
        lacks_digest_key = is_stores_key(reader, keys.digest_key) is False
        if record:
            entry = decode_entry(reader.line(record))
            starts = iter([(record, entry)] if isinstance(entry, Record) else [])
        else:
            starts = tracer.find("message_id", message_id or "")
        result = tracer.trace(starts, depth=depth, limit=limit)
    if not result["roots"]:
        raise CustodyError("There is no such event. It may be erased or not yet stored: `nats-sink coverage` tells.")
    (print_json if as_json else _print_tree)(result)
    if lacks_digest_key:
        raise CustodyError(
            "The answer is partial: without this store's digest key, links into encrypted bodies are lost."
        )


def _print_tree(result: dict[str, Any]) -> None:
    for root in result["roots"]:
        _print(root, "", "")
    cut = " It was cut short: raise --depth or --limit." if result["truncated"] else ""
    events = plural(result["node_count"] - result["dangling"], "event")
    say(f"{events}, {plural(result['dangling'], 'link leads', 'links lead')} nowhere.{cut}")


def _flat(value: object) -> str:
    return " ".join(f"{k}={_flat(v)}" for k, v in value.items()) if isinstance(value, dict) else str(value)


def _print(node: dict[str, Any], lead: str, indent: str) -> None:
    if node.get("dangling"):
        hint = "; the id is encrypted, so try --decrypt" if node["value"].startswith("hmac:") else ""
        return say(f"{lead}{printable(node['value'], 120)}  [leads nowhere: no such record{hint}]", color="yellow")
    name = printable(node["message_id"] or node["record"], 120)
    status = node["status"] + (f" ({node['reason']})" if node["reason"] else "")
    marks = "".join(f"  [{text}]" for key, text in _MARKS.items() if node.get(key))
    if "store" in node:
        marks = f"  [in {node['store']}]{marks}"
    at = format_time(node["message_created_at_epoch_ns"])
    say(f"{lead}{name}  {printable(node['subject'], 120)}  {at}  {status}{marks}")
    children = [(f"<- {each['relation']}", each) for each in node.get("causes", ())]
    children += [(f"-> {each['relation']} of", each) for each in node.get("effects", ())]
    for label, value in node.get("provenance", {}).items():
        say(f"{indent}{'|' if children else ' '}  {label}: {printable(_flat(value), 300)}")
    for number, (arrow, child) in enumerate(children, 1):
        last = number == len(children)
        _print(child, f"{indent}{'`' if last else '|'}- {arrow} ", indent + ("   " if last else "|  "))
    return None
