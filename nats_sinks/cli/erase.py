from typing import Any

import click

from nats_sinks.audit.actions import action
from nats_sinks.audit.retention import erasure
from nats_sinks.audit.retention.plan import Fate, Request, Tally, plan
from nats_sinks.audit.selection import Selection
from nats_sinks.cli import erasing
from nats_sinks.cli.entering import enter
from nats_sinks.cli.options import REF, WORDS, with_format, with_store
from nats_sinks.cli.output import plural, progress_bar, say
from nats_sinks.cli.selecting import with_binding_selection
from nats_sinks.cli.sweep import Emit, Sweep
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Ref
from nats_sinks.store.several import despite_outages
from nats_sinks.store.store import Store

_NAMES_SHOWN = 10
# A request is met only if nothing that it means, or may mean, is left.
_UNMET = (Fate.HELD, Fate.WAITING, Fate.KEPT, Fate.UNREADABLE)


@click.command()
@with_store
@with_binding_selection
@click.option("--record", "records", type=REF, multiple=True, help="This record too, by its name. Repeatable.")
@click.option("--authority", required=True, type=WORDS, help="Who or what orders the erasure.")
@click.option("--reason", required=True, type=WORDS, help="Such as the number of the request.")
@click.option("--before-expiry", is_flag=True, help="Also erase records that a retention rule still keeps.")
@erasing.with_yes
@erasing.with_accept_damage
@with_format
def command(
    store: Store,
    *,
    selection: Selection,
    records: tuple[Ref, ...],
    authority: str,
    reason: str,
    before_expiry: bool,
    yes: bool,
    accept_damage: bool,
    as_json: bool,
) -> None:
    """Erase chosen records for good, such as one person's, on request.

    It shows its plan and asks first. Holds win. The signed receipt names no value of the selection.
    Exits 1 if anything that the request means, or may mean, is left.

    \b
    Examples:
      nats-sink erase nats-sink.toml --where device_id=probe-7 --authority "Privacy office" --reason "Request 12"
      nats-sink erase nats-sink.toml --where body.driver=D-17 --before-expiry --yes --authority DPO --reason R-13
    """
    if selection.takes_all and not records:
        raise click.UsageError("Say what to erase: --where, --subject, --field with --value, or --record.")
    chosen = None if selection.takes_all else selection
    requests = {
        name: Request(chosen, refs, authority, reason, before_expiry)
        for name, refs in _by_store(store, records).items()
        if chosen or refs
    }

    def show_plan(store: Store, emit: Emit) -> None:
        request, excused = requests[store.config.store_name], store.closed_logs() if accept_damage else ()
        with progress_bar("Counting", store, passes=2) as progress:
            planned, book = plan(store, request, progress, excused)
        if not as_json:
            say(f"To erase: {plural(planned.fates[Fate.ERASE], 'record')}.")
            _print_left(planned)
        elif not yes:
            emit({"to_erase": planned.fates[Fate.ERASE]} | _left_as_json(planned))
        erasing.warn_of_review(book)

    def erase(store: Store, emit: Emit) -> None:
        _erase(store, emit, requests[store.config.store_name], accept_damage=accept_damage, as_json=as_json)

    sweep = Sweep(store, as_json=as_json, stores=[each for each in store.members if each.config.store_name in requests])
    sweep.run(show_plan)
    if not yes:
        erasing.confirm_plans(sweep)
    sweep.run(erase)
    sweep.print_document()
    sweep.end()


def _by_store(store: Store, records: tuple[Ref, ...]) -> dict[str, frozenset[Ref]]:
    """Give each record to its store. A mistyped name stops the erasure in all of them."""
    if len(store.members) == 1 or not records:
        return {each.config.store_name: frozenset(records) for each in store.members}
    with despite_outages(store) as reached:
        for ref in records:
            if not ((head := reached.storage.head(ref.log)) and ref.index < head.size):
                raise CustodyError(f"There is no entry {ref} in any store. Check its name.")
    logs = {each.config.store_name: each.storage.logs() for each in store.members}
    return {name: frozenset(ref for ref in records if ref.log in logs[name]) for name in logs}


def _erase(store: Store, emit: Emit, request: Request, *, accept_damage: bool, as_json: bool) -> None:
    with progress_bar("Erasing", store, passes=erasure.PASSES) as progress:
        result = erasure.apply(store, request, progress, accept_damage=accept_damage)
    notice = action("erase", request.selection or Selection(), request.authority, request.reason)
    enter(store, notice, result.erased)
    unmet = sum(result.left.fates[fate] for fate in _UNMET)
    ok = result.ok and not unmet and not result.artifacts.waiting
    if as_json:
        emit({"ok": ok} | erasing.result_as_json(result) | _left_as_json(result.left))
    else:
        erasing.print_result(store, result)
        if ok and (similar := result.left.fates[Fate.SIMILAR]):
            near = f"{plural(similar, 'record')} with the value in another spelling or place"
            say(f"OK: no exact match is left, and the store verifies. Kept {near}.", color="yellow")
        elif ok:
            say("OK: no record of this selection is left, and the store verifies.", color="green")
        else:
            left = plural(unmet + result.left.fates[Fate.ERASE], "record")
            say(f"NOT COMPLETE: {left} left; the lines above say what remains, and why.", color="red")
    raise SystemExit(0 if ok else 1)


def _left_as_json(tally: Tally) -> dict[str, Any]:
    counts = {str(fate): tally.fates[fate] for fate in (*_UNMET, Fate.SIMILAR)}
    return counts | {f"{fate}_records": names for fate, names in tally.listed.items()}


def _print_left(tally: Tally) -> None:
    explanations = {
        Fate.HELD: "Held, and so kept: {count}.",
        Fate.WAITING: f"Kept {erasing.WAITING}: {{count}}.",
        Fate.KEPT: "Still kept by a retention rule: {count}. --before-expiry erases those too.",
        Fate.UNREADABLE: "Could not be read well enough to tell: {count} ({names}). They are malformed, or "
        "encrypted under a key that the config lacks. Add the key, or name those that should go with --record.",
        Fate.SIMILAR: "Not meant, but with the value in another spelling or place: {count} ({names}).",
    }
    for fate, text in explanations.items():
        if count := tally.fates[fate]:
            names = tally.listed.get(fate, [])[:_NAMES_SHOWN] + (["..."] if count > _NAMES_SHOWN else [])
            say(text.format(count=plural(count, "record"), names=", ".join(names)), color="yellow")
