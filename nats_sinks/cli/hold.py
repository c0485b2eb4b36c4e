import time
from collections import Counter
from typing import Any

import click

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.retention.book import Book, release_hold, review_holds
from nats_sinks.audit.retention.holds import Hold, add_hold
from nats_sinks.audit.retention.scope import Scopes
from nats_sinks.audit.search import Progress, Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.options import WORDS, Parsed, with_format, with_store, with_store_to_read
from nats_sinks.cli.output import plural, print_json, print_table, progress_bar, say
from nats_sinks.cli.selecting import with_binding_selection
from nats_sinks.common.times import format_time, parse_duration, parse_time
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.store import Store


def _expiry(text: str) -> int:
    try:
        at_ns = parse_time(text.strip())
    except ValueError:
        try:
            at_ns = time.time_ns() + parse_duration(text)
        except ValueError as error:
            raise click.BadParameter(f"give an ISO 8601 time such as 2030-01-31, or a length: {error}.") from None
    if not time.time_ns() < at_ns < 2**63:
        raise ValueError
    return at_ns


_EXPIRY = Parsed("time", _expiry, "a future ISO 8601 time such as 2030-01-31, or a length such as 90d")


@click.group()
def command() -> None:
    """Keep records from erasure, for a stated authority and reason.

    \b
    Examples:
      nats-sink hold add nats-sink.toml --where track_id=TRACK-9001 --authority "Case 7" --reason Inquiry
      nats-sink hold list nats-sink.toml
      nats-sink hold release nats-sink.toml hold-1a2b3c4d --authority "Case 7" --reason Closed
      nats-sink hold review nats-sink.toml --authority "Records office" --reason "Compared with the case files"
    """


def _count_covered(store: Store, reader: Reader, holds: list[Hold], progress: Progress) -> dict[str, int]:
    keys, counts = ReaderKeys(store.config), Counter[int]()
    scopes = Scopes((hold.scope for hold in holds), keys)
    for _, record in records_of(Search(reader, keys, progress).in_log_order(Selection())) if holds else ():
        counts.update(scopes.covering(record))
    return {hold.id: counts[number] for number, hold in enumerate(holds)}


def _as_json(hold: Hold, records: int | None) -> dict[str, Any]:
    about = ("id", "scope", "authority", "reason", "placed_at_ns", "expires_at_ns", "released_at_ns")
    released_by = hold.release.data["authority"] if hold.release else None
    state = {"released_by": released_by, "state": hold.state(time.time_ns()), "records": records}
    return {name: getattr(hold, name) for name in about} | state


@command.command()
@with_store
@with_binding_selection
@click.option("--classification", type=WORDS, multiple=True, help="The same as --where classification=VALUE.")
@click.option("--authority", required=True, type=WORDS, help="Who or what orders the hold.")
@click.option("--reason", required=True, type=WORDS)
@click.option("--expires", type=_EXPIRY, help="When it ends by itself.  [default: never]")
@with_format
def add(
    store: Store,
    selection: Selection,
    classification: tuple[str, ...],
    authority: str,
    reason: str,
    expires: int | None,
    as_json: bool,
) -> None:
    """Place a hold on all records, present and future, that match or may match.

    It then reads the store, to say how many it covers. --subject '>' holds everything.
    """
    scope = selection.narrowed("classification", classification)
    if scope.takes_all:
        raise click.UsageError("Say what to hold: --where, --subject, --classification, or --field with --value.")
    hold = add_hold(store, scope, authority, reason, expires)
    if not as_json:
        end = f"until {format_time(expires, 'seconds')}" if expires else "until it is released"
        say(f"Placed {hold.id} on {hold.scope.describe()}, {end}.")
    reader = store.reader(OnDamage.SKIP)
    with progress_bar("Counting", store) as progress:
        covered = _count_covered(store, reader, [hold], progress)[hold.id]
    if as_json:
        print_json(_as_json(hold, covered))
    elif covered:
        say(f"It covers {plural(covered, 'record')} now, and any that match later.", color="green")
    if not covered:
        say(
            "Warning: it covers 0 records now. Check its spelling, unless they are yet to come.",
            color="yellow",
            err=True,
        )
    reader.finish()


@command.command("list")
@with_store_to_read
@with_format
def list_(store: Store, as_json: bool) -> None:
    """List all holds, with how many records each active one covers."""
    book, reader = Book(ReaderKeys(store.config).digest_key), store.reader(OnDamage.SKIP)
    with progress_bar("Counting", store, passes=2) as progress:
        book.catch_up(reader, progress)
        book.add_saved_copies(store)
        counts = _count_covered(store, reader, book.active_holds(), progress)
    if as_json:
        holds = [_as_json(hold, counts.get(hold.id)) for hold in book.holds]
        print_json({"holds": holds, "needs_review": bool(book.unreviewed)})
    elif book.holds or not reader.problems:
        _print_list(book, counts)
    reader.finish()


def _print_list(book: Book, counts: dict[str, int]) -> None:
    rows = [
        [
            hold.id,
            hold.state(time.time_ns()),
            hold.scope.describe(),
            f"{counts[hold.id]:,}" if hold.id in counts else None,
            hold.authority,
            hold.reason,
            *(at_ns and format_time(at_ns, "seconds") for at_ns in (hold.placed_at_ns, hold.expires_at_ns)),
        ]
        for hold in book.holds
    ]
    if rows:
        print_table(["id", "state", "scope", "records", "authority", "reason", "placed", "expires"], rows)
    else:
        say("The store has no hold.")
    for hold in book.active_holds():
        if not hold.is_readable:
            say(f"NOTE  Without its digest key, {hold.id} cannot be read, and holds records of any value.")
        elif not counts[hold.id]:
            say(f"NOTE  {hold.id} covers 0 records.", color="yellow")
    for why in book.unreviewed.values():
        advice = "Nothing is erased until `nats-sink hold review CONFIG`"
        say(f"NOTE  The store lost entries ({why}), so this list may lack holds. {advice}.", color="yellow")


@command.command()
@with_store
@click.argument("hold_id", metavar="ID")
@click.option("--authority", required=True, type=WORDS, help="Who or what ends the hold.")
@click.option("--reason", type=WORDS)
def release(store: Store, hold_id: str, authority: str, reason: str | None) -> None:
    """End a hold. The next `retention apply` may erase what it kept."""
    released = release_hold(store, hold_id.strip().lower(), authority, reason)
    say(f"Released {hold_id}." if released else f"{hold_id} was released already.")


@command.command()
@with_store
@click.option("--authority", required=True, type=WORDS, help="Who confirms it.")
@click.option("--reason", required=True, type=WORDS, help="How they know.")
def review(store: Store, authority: str, reason: str) -> None:
    """After lost entries, confirm that no hold is missing, so that erasing can go on."""
    losses, holds = review_holds(store, authority, reason)
    if losses:
        say(f"Recorded that the {plural(len(holds), 'hold')} in force are all there should be. Erasing can go on.")
    else:
        say("No entries were lost since the last review, so there is nothing to confirm.")
