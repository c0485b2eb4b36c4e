from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import click

from nats_sinks.audit.actions import action
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.republish.letters import ExcludedMessages
from nats_sinks.audit.republish.stored import StoredMessages
from nats_sinks.audit.republish.target import Target
from nats_sinks.audit.search import Search
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.entering import enter, enter_in_each, with_grounds
from nats_sinks.cli.options import RATE, Parsed, require_config_file, require_some_key, with_format, with_store_to_read
from nats_sinks.cli.output import plural, print_json, progress_bar, say
from nats_sinks.cli.selecting import with_selection
from nats_sinks.common import subjects
from nats_sinks.errors import CustodyError
from nats_sinks.jetstream.blocking import BlockingConnection
from nats_sinks.jetstream.connection import Connection
from nats_sinks.records.envelope import Delivery
from nats_sinks.store.several import require_every_store
from nats_sinks.store.store import Store


def _prefix(text: str) -> str:
    if not (subjects.is_literal(text) and text.isprintable() and len(text) <= 255) or text.startswith(("$", "_")):
        raise ValueError
    return text


_PREFIX = Parsed("prefix", _prefix, "a subject such as replay.case12, with no wildcard and no $ or _ at its start")


@click.command()
@with_store_to_read
@with_selection
@click.option("--to", "prefix", required=True, type=_PREFIX, help="Each message goes to PREFIX.<its subject>.")
@click.option("--from-dlq", is_flag=True, help="Take the messages that policy excluded, from the DLQ.")
@click.option("--rate", type=RATE, default=1000, show_default=True, help="Messages a second.")
@click.option("--allow-loop", is_flag=True, help="Publish also where our own consumer gets the messages again.")
@click.option("--without-ids", is_flag=True, help="Leave out Nats-Msg-Id, so that the stream drops none as a repeat.")
@with_grounds
@click.option("--dry-run", is_flag=True, help="Check and count the messages, and publish none.")
@with_format
def command(
    store: Store,
    *,
    selection: Selection,
    prefix: str,
    from_dlq: bool,
    rate: float,
    allow_loop: bool,
    without_ids: bool,
    authority: str | None,
    reason: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Publish stored messages into NATS again, with their exact bytes.

    Encrypted bodies go out in plain, as they came. Headers that steer the server are left out.
    Exits 1 if any selected message did not arrive.

    \b
    Examples:
      nats-sink republish nats-sink.toml --where track_id=TRACK-9001 --to replay --rate 200
      nats-sink republish nats-sink.toml --from-dlq --where classification=SECRET --to secure
    """
    if selection.takes_all and not from_dlq:
        raise click.UsageError("Say what to republish: --where, --subject, --since, --until or --from-dlq.")
    require_config_file(store.config, "the server to publish to")
    require_every_store(store)
    config = store.config
    with ExitStack() as stack:
        nats = stack.enter_context(BlockingConnection(Connection(config.nats, reads_content=from_dlq)))
        target = Target(config, nats, prefix, allow_loop=allow_loop, keep_ids=not without_ids)
        messages: ExcludedMessages | StoredMessages
        if from_dlq:
            messages = ExcludedMessages(config, nats, selection)
        else:
            require_some_key(store)
            progress = stack.enter_context(progress_bar("Republishing", store, passes=2))
            search = Search(stack.enter_context(store.reader()), ReaderKeys(config), progress)
            messages = StoredMessages(config, search, selection)
        count, entered = target.check(messages), []
        if count and not dry_run:
            # Before the first message, so that a run which is cut short is in the log too.
            notice = action("republish", selection, authority, reason, to=selection.redact(prefix), from_dlq=from_dlq)
            if isinstance(messages, StoredMessages):
                entered = enter_in_each(store, notice, messages.counts_by_log)
            elif name := enter(store.members[0], notice, count):
                entered = [name]
            _publish(target, messages, rate, count)
    result = _result(target, messages, count, dry_run=dry_run) | {"entered": entered}
    print_json(result) if as_json else _print(result, prefix)
    raise SystemExit(0 if result["ok"] else 1)


def _publish(target: Target, messages: Iterable[Delivery], rate: float, count: int) -> None:
    try:
        target.publish(messages, rate)
    except CustodyError, KeyboardInterrupt:
        done = target.published + target.repeats
        say(f"Stopped after {done:,} of {plural(count, 'message')}. Some more may have arrived.", color="red", err=True)
        raise


def _result(
    target: Target, messages: ExcludedMessages | StoredMessages, count: int, *, dry_run: bool
) -> dict[str, Any]:
    result: dict[str, Any] = {"dry_run": dry_run, "selected": count, "published": target.published}
    result |= {"confirmed": target.has_stream, "repeats": target.repeats, "dropped_headers": target.dropped_headers}
    if isinstance(messages, StoredMessages):
        result |= {"statuses": messages.statuses, "decrypted": messages.decrypted, "excluded": messages.excluded}
    else:
        result |= {"incomplete": len(messages.incomplete), "other_letters": messages.others}
    all_arrived = dry_run or target.published == count
    return {"ok": bool(count) and all_arrived and not (result.get("excluded") or result.get("incomplete"))} | result


def _print(result: dict[str, Any], prefix: str) -> None:
    if not result["selected"]:
        say("No message matches, so none was published.", color="yellow")
    elif result["dry_run"]:
        say(f"Would publish {plural(result['selected'], 'message')} under {prefix}.")
    else:
        say(f"Published {result['published']:,} of {plural(result['selected'], 'message')} under {prefix}.")
    if result["selected"] and not result["confirmed"]:
        say(f"No stream keeps {prefix}.>, so only subscribers get them, and nothing confirms that.", color="yellow")
    for name, count in result["dropped_headers"].items():
        say(f"Left out of {plural(count, 'message')}: {name}.")
    counts = result | result.get("statuses", {})
    notes = {
        "duplicate": "Duplicates among them: {:,}. --where status=stored leaves those out.",
        "quarantined": "Quarantined among them: {:,}. --where status=stored leaves those out.",
        "decrypted": "Encrypted in the store, and in plain here: {:,}.",
        "other_letters": "Passed over in the DLQ, as no letter of this config's consumers: {:,}.",
        "repeats": "Dropped by the stream, which had seen their Nats-Msg-Id: {:,}. --without-ids sends them anyway.",
        "excluded": "Not published, as policy kept them out of the store: {:,}. --from-dlq has those.",
        "incomplete": "Not published, as the DLQ lacks some of their chunks: {:,}.",
    }
    for key, note in notes.items():
        if counts.get(key):
            say(note.format(counts[key]), color="yellow")
