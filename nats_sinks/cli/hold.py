import time
from collections import Counter
from contextlib import suppress
from typing import Any

import click

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.retention.book import Book, NoSuchHold, by_id, release_hold, review_holds
from nats_sinks.audit.retention.holds import Hold, add_hold, share_hold
from nats_sinks.audit.retention.scope import Scopes
from nats_sinks.audit.search import Progress, Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.options import WORDS, Parsed, was_store_named, with_each_store_to_read, with_format, with_store
from nats_sinks.cli.output import plural, print_json, print_table, progress_bar, say
from nats_sinks.cli.selecting import with_binding_selection
from nats_sinks.cli.sweep import Emit, Sweep, in_each_store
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
    Without --store it is for every store, also for one that is added later.
    """
    scope = selection.narrowed("classification", classification)
    if scope.takes_all:
        raise click.UsageError("Say what to hold: --where, --subject, --classification, or --field with --value.")
    placed: list[Hold] = []
    counts: dict[str, int] = {}

    def place(store: Store, emit: Emit) -> None:
        if placed:
            share_hold(store, placed[0])
        else:
            placed.append(add_hold(store, scope, authority, reason, expires, is_shared=not was_store_named()))

    def count(store: Store, emit: Emit) -> None:
        reader = store.reader(OnDamage.SKIP)
        with progress_bar("Counting", store) as progress:
            counts[store.config.store_name] = _count_covered(store, reader, placed, progress)[placed[0].id]
        if not sweep.is_several:
            _print_covered(_as_json(placed[0], sum(counts.values())), as_json=as_json)
        reader.finish()

    sweep = Sweep(store)
    sweep.run(place, headings=False)
    if not placed:
        sweep.end()
    names = [each.config.store_name for each in sweep.sound]
    if not as_json:
        end = f"until {format_time(expires, 'seconds')}" if expires else "until it is released"
        where = f", in {', '.join(names)}" if store.config.whole.stores else ""
        say(f"Placed {placed[0].id} on {placed[0].scope.describe()}, {end}{where}.")
    if len(names) < len(store.members):
        sweep.fail("The hold is placed. A store that it did not reach takes it up before anything is erased there.")
    sweep.run(count, headings=False)
    if sweep.is_several:
        _print_covered(_as_json(placed[0], sum(counts.values())) | {"stores": names}, as_json=as_json)
    sweep.end()


def _print_covered(hold: dict[str, Any], *, as_json: bool) -> None:
    covered = hold["records"]
    if as_json:
        print_json(hold)
    elif covered:
        say(f"It covers {plural(covered, 'record')} now, and any that match later.", color="green")
    if not covered:
        say(
            "Warning: it covers 0 records now. Check its spelling, unless they are yet to come.",
            color="yellow",
            err=True,
        )


@command.command("list")
@with_each_store_to_read
@with_format
def list_(store: Store, as_json: bool) -> None:
    """List all holds, with how many records each active one covers."""
    books: dict[str, Book] = {}
    counts = Counter[str]()

    def show(*, is_whole: bool) -> None:
        holds, with_stores = by_id(books), bool(store.config.whole.stores)
        losses = [why for book in books.values() for why in book.unreviewed.values()]
        if as_json:
            listed = [
                _as_json(hold, counts.get(hold.id)) | ({"stores": names} if with_stores else {})
                for hold, names in holds
            ]
            print_json({"holds": listed, "needs_review": bool(losses)})
        elif holds or is_whole:
            _print_list(holds, counts, losses, with_stores=with_stores)

    def read(store: Store, emit: Emit) -> None:
        book, reader = Book(ReaderKeys(store.config).digest_key), store.reader(OnDamage.SKIP)
        with progress_bar("Counting", store, passes=2) as progress:
            book.catch_up(reader, progress)
            book.add_saved_copies(store)
            book.add_shared(store)
            counts.update(_count_covered(store, reader, book.active_holds(), progress))
        books[store.config.store_name] = book
        if not sweep.is_several:
            show(is_whole=not (reader.problems or book.doubts))
            for doubt in book.doubts:
                sweep.fail(f"The list may lack holds that are for every store. {doubt}")
        reader.finish()

    sweep = Sweep(store)
    sweep.run(read, headings=False)
    if sweep.is_several:
        show(is_whole=len(sweep.sound) == len(store.members))
    sweep.end()


def _print_list(
    holds: list[tuple[Hold, list[str]]], counts: dict[str, int], losses: list[str], *, with_stores: bool
) -> None:
    rows = [
        [
            hold.id,
            hold.state(time.time_ns()),
            hold.scope.describe(),
            f"{counts[hold.id]:,}" if hold.id in counts else None,
            hold.authority,
            hold.reason,
            *(at_ns and format_time(at_ns, "seconds") for at_ns in (hold.placed_at_ns, hold.expires_at_ns)),
            *([", ".join(names)] if with_stores else []),
        ]
        for hold, names in holds
    ]
    if rows:
        headings = ["id", "state", "scope", "records", "authority", "reason", "placed", "expires"]
        print_table([*headings, "in force in"] if with_stores else headings, rows)
    else:
        say("The store has no hold.")
    for hold in (hold for hold, names in holds if names):
        if not hold.is_readable:
            say(f"NOTE  Without its digest key, {hold.id} cannot be read, and holds records of any value.")
        elif not counts[hold.id]:
            say(f"NOTE  {hold.id} covers 0 records.", color="yellow")
    for why in losses:
        advice = "Nothing is erased until `nats-sink hold review CONFIG`"
        say(f"NOTE  The store lost entries ({why}), so this list may lack holds. {advice}.", color="yellow")


@command.command()
@with_store
@click.argument("hold_id", metavar="ID")
@click.option("--authority", required=True, type=WORDS, help="Who or what ends the hold.")
@click.option("--reason", type=WORDS)
def release(store: Store, hold_id: str, authority: str, reason: str | None) -> None:
    """End a hold. The next `retention apply` may erase what it kept."""
    released: dict[str, bool] = {}

    def release_in(store: Store, emit: Emit) -> None:
        with suppress(NoSuchHold):
            released[store.config.store_name] = release_hold(store, hold_id.strip().lower(), authority, reason)

    sweep = Sweep(store)
    sweep.run(release_in, headings=False)
    if names := [name for name, is_new in released.items() if is_new]:
        say(f"Released {hold_id} in {', '.join(names)}." if store.config.whole.stores else f"Released {hold_id}.")
    elif released:
        say(f"{hold_id} was released already.")
    else:
        sweep.fail(str(NoSuchHold(hold_id.strip().lower())))
    if len(sweep.sound) < len(store.members):
        sweep.fail("Run it again once every store answers: the hold stays in force in any that did not.")
    sweep.end()


@command.command()
@with_store
@click.option("--authority", required=True, type=WORDS, help="Who confirms it.")
@click.option("--reason", required=True, type=WORDS, help="How they know.")
def review(store: Store, authority: str, reason: str) -> None:
    """After lost entries, confirm that no hold is missing, so that erasing can go on."""

    def review_in(store: Store, emit: Emit) -> None:
        losses, holds = review_holds(store, authority, reason)
        if losses:
            say(f"Recorded that the {plural(len(holds), 'hold')} in force are all there should be. Erasing can go on.")
        else:
            say("No entries were lost since the last review, so there is nothing to confirm.")

    in_each_store(store, review_in)
