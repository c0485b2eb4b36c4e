import click
import msgspec

from nats_sinks.audit.checkpoints import share_out
from nats_sinks.audit.incremental import Extent, Verified, by_log, count
from nats_sinks.audit.report.wording import describe_standing
from nats_sinks.audit.verify import Verification, unclaimed_fault
from nats_sinks.audit.witnessing.check import WitnessCheck
from nats_sinks.cli.options import (
    Parsed,
    require_some_key,
    with_attesters,
    with_checkpoints,
    with_each_store_to_read,
    with_format,
)
from nats_sinks.cli.output import plural, progress_bar, say
from nats_sinks.cli.sweep import Emit, Sweep
from nats_sinks.common import ranges
from nats_sinks.common.times import format_time, parse_duration
from nats_sinks.ledger.attestation import Attester
from nats_sinks.store.store import Store

_PERIOD = "30d"


def _period(text: str) -> int:
    if not (period_ns := parse_duration(text)):
        raise ValueError
    return period_ns


@click.command()
@with_each_store_to_read
@with_checkpoints
@with_attesters
@click.option("--incremental", is_flag=True, help="Check what is new, and a rotating share of the rest.")
@click.option(
    "--period",
    "period_ns",
    type=Parsed("length", _period, "a length of time such as 12h, 30d or 6mo"),
    help=f"With --incremental: the time within which every entry is checked again.  [default: {_PERIOD}]",
)
@with_format
def command(
    store: Store,
    checkpoints: list[str],
    required: list[Attester],
    incremental: bool,
    period_ns: int | None,
    as_json: bool,
) -> None:
    """Check that no record was changed, removed, moved or added.

    Exits 1 and says where if one was. Keys come from --key, else the config and the state directory,
    and never from the store.

    \b
    Examples:
      nats-sink verify nats-sink.toml
      nats-sink verify nats-sink.toml --incremental
      nats-sink verify auditor.toml --key signing.pub --checkpoint 2027-01-31.checkpoint
      nats-sink verify auditor.toml --key signing.pub --witness witness.pub --tsa-ca tsa-root.pem
    """
    if period_ns and not incremental:
        raise click.UsageError("--period needs --incremental. Without that, everything is checked now.")
    shares, unclaimed = share_out(store, checkpoints)
    if checkpoints and not (unclaimed or any(shares.values())):
        raise click.UsageError("The checkpoints are all of other stores, so they would check nothing.")

    def verify_one(store: Store, emit: Emit) -> None:
        require_some_key(store)
        extent, notes = None, shares[store.config.store_name]
        witness_check = WitnessCheck(store, required)
        with progress_bar("Verifying", store) as progress:
            if incremental:
                result, extent = Verified(store).check_share(period_ns or _period(_PERIOD), progress, notes)
            else:
                result = Verified(store).check_all(progress, notes)
        witness_check.add_to(result)
        if as_json:
            emit(msgspec.structs.asdict(result) | ({"incremental": extent} if extent else {}))
        else:
            _print(result, extent)
        raise SystemExit(0 if result.ok else 1)

    sweep = Sweep(store, as_json=as_json)
    sweep.run(verify_one)
    for note in unclaimed:
        sweep.fail(f"{unclaimed_fault(note)}.")
    sweep.print_document()
    sweep.end()


def _print_extent(extent: Extent) -> None:
    for log, entries in by_log(extent.checked).items():
        say(f"Checked now in log {log}: entries {ranges.describe(entries, limit=len(entries))}.")
    if times := sorted(format_time(each.checked_at_ns, "seconds") for each in extent.not_checked):
        when = f"at {times[0]}" if times[0] == times[-1] else f"between {times[0]} and {times[-1]}"
        say(f"Not checked now: {plural(count(extent.not_checked), 'entry', 'entries')}, last checked {when}.")
    if extent.strays_checked_at_ns:
        when = format_time(extent.strays_checked_at_ns, "seconds")
        say(f"Files that belong to no log were last looked for at {when}.")


def _print_witnessed(result: Verification) -> None:
    for each in result.witnessed:
        how = "Its signatures were not checked: --witness and --tsa-ca do that."
        if each.checked:
            how = f"Its last signature is of {format_time(each.last_at_ns, 'seconds')}." if each.last_at_ns else ""
        say(f"WITNESS  {each.by}: {describe_standing(each.waiting_entries, each.waiting_seconds)}. {how}".strip())
    if result.ok and any(each.checked and each.waiting_entries for each in result.witnessed):
        say("NOTE  All entries from before this check are witnessed. Those that came since are not vouched for.")


def _print(result: Verification, extent: Extent | None) -> None:
    for fault in result.faults:
        say(f"FAULT  {fault}.", color="red")
    for each in result.discontinuities:
        accepted = format_time(each["accepted_at_ns"], "seconds")
        what = f"Log {each['log']} was closed" if each["log"] else "This store took another's place"
        say(f"DISCONTINUITY  {what} at {accepted}: {each['why']}.", color="yellow")
    for note in result.notes:
        say(f"NOTE  {note}")
    _print_witnessed(result)
    if extent:
        _print_extent(extent)
    rest = " The rest was not checked now." if extent and extent.not_checked else ""
    checked = f"{plural(result.records, 'record')} in {plural(len(result.logs), 'log')}"
    if result.ok:
        if result.erased:
            say(f"{plural(result.erased, 'record was', 'records were')} erased, each under a signed receipt.")
        if result.checkpoints_matched:
            grown = "The store's commits agree with" if rest else "The store has only grown since"
            say(f"{grown} the {plural(result.checkpoints_matched, 'checkpoint')} given.")
        breaks = plural(len(result.discontinuities), "accepted discontinuity", "accepted discontinuities")
        say(
            f"OK: {checked}, signed and unchanged{f', with {breaks}' if result.discontinuities else ''}.{rest}",
            color="green",
        )
    else:
        say(f"FAILED: {plural(len(result.faults) + result.faults_not_listed, 'fault')}.", color="red")
