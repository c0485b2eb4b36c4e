from functools import partial
from typing import Any

import click

from nats_sinks.audit import incremental
from nats_sinks.audit.retention import erasure
from nats_sinks.audit.retention.plan import Fate, plan
from nats_sinks.cli import erasing
from nats_sinks.cli.options import require_config_file, with_each_store_to_read, with_format, with_store
from nats_sinks.cli.output import plural, print_table, progress_bar, say
from nats_sinks.cli.sweep import Emit, Sweep, in_each_store
from nats_sinks.store.store import Store

_FATES = Fate.ERASE, Fate.HELD, Fate.WAITING, Fate.KEPT


@click.group()
def command() -> None:
    """Erase records that have outlived the config's retention rules.

    \b
    Examples:
      nats-sink retention plan nats-sink.toml
      nats-sink retention apply nats-sink.toml --yes
    """


def _plan(store: Store, emit: Emit, *, as_json: bool, accept_damage: bool = False) -> None:
    with progress_bar("Counting", store, passes=2) as progress:
        tally, book = plan(store, None, progress, excused=store.closed_logs() if accept_damage else ())
    erasing.warn_of_review(book)
    totals = {str(fate): tally.fates[fate] for fate in _FATES}
    counts = totals | {"needs_review": bool(book.unreviewed), "rules": tally.by_rule(store.config)}
    (emit if as_json else _print_plan)(counts)
    if book.doubts:
        raise SystemExit(1)


def _print_plan(counts: dict[str, Any]) -> None:
    columns = {"rule": "rule", "expired": "to erase", "held": "held", "waiting": "waiting", "kept": "kept"}
    if not counts["waiting"]:
        del columns["waiting"]
    print_table(list(columns.values()), [[rule[name] for name in columns] for rule in counts["rules"]])
    say(f"{plural(counts['expired'], 'record')} to erase; {counts['held']:,} more have expired and are held.")
    if counts["waiting"]:
        say(f"Kept {erasing.WAITING}: {plural(counts['waiting'], 'record')}.")


def _what_verifies(result: erasure.Result) -> str:
    if result.verified is None:
        return ", and the store verifies"
    if not result.verified:
        return ". This run did not verify the store"
    entries = plural(incremental.count(result.verified), "entry", "entries")
    return f". This run verified only the {entries} that were new or may have expired"


@command.command("plan")
@with_each_store_to_read
@with_format
def plan_(store: Store, as_json: bool) -> None:
    """Count what would be erased. It changes nothing."""
    require_config_file(store.config, "the retention rules")
    in_each_store(store, partial(_plan, as_json=as_json), as_json=as_json)


@command.command()
@with_store
@erasing.with_yes
@erasing.with_accept_damage
@with_format
def apply(store: Store, yes: bool, accept_damage: bool, as_json: bool) -> None:
    """Erase what has expired and is not held, for good, then audit the result.

    A tombstone and a signed receipt stay. It works while the daemon runs, and can be run again after a crash.
    """
    sweep = Sweep(store, as_json=as_json)
    if not yes:
        sweep.run(partial(_plan, as_json=as_json, accept_damage=accept_damage))
        erasing.confirm_plans(sweep)
    sweep.run(partial(_apply, as_json=as_json, accept_damage=accept_damage))
    sweep.print_document()
    sweep.end()


def _apply(store: Store, emit: Emit, *, as_json: bool, accept_damage: bool) -> None:
    with progress_bar("Erasing", store, passes=erasure.PASSES) as progress:
        result = erasure.apply(store, None, progress, accept_damage=accept_damage)
    if as_json:
        share = {} if result.verified is None else {"entries_verified": incremental.count(result.verified)}
        emit({"ok": result.ok} | erasing.result_as_json(result) | share)
    else:
        erasing.print_result(store, result)
        if result.ok:
            say(f"OK: nothing else is due to be erased{_what_verifies(result)}.", color="green")
        else:
            left = plural(result.left.fates[Fate.ERASE], "expired record")
            faults = plural(len(result.faults) + len(result.traces) + result.artifacts.shared, "fault")
            say(f"FAILED: {left} left, and {faults}.", color="red")
    raise SystemExit(0 if result.ok else 1)
