from pathlib import Path

import click

from nats_sinks.audit.bundle import MAX_BUNDLE_BYTES, check_bundle, parse_bundle
from nats_sinks.cli.options import with_format, with_public_keys
from nats_sinks.cli.output import plural, print_json, print_table, say
from nats_sinks.common.times import format_time
from nats_sinks.ledger.note import Verifier


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@with_public_keys(required=True)
@with_format
def command(file: Path, trusted: list[Verifier], as_json: bool) -> None:
    """Check a proof bundle offline, with the public key alone.

    \b
    Example:
      nats-sink verify-proof evt-7.proof --key signing.pub
    """
    try:
        with file.open("rb") as opened:
            if len(data := opened.read(MAX_BUNDLE_BYTES + 1)) > MAX_BUNDLE_BYTES:
                raise ValueError(f"it is larger than {MAX_BUNDLE_BYTES} bytes, which no proof bundle is")
        result = check_bundle(parse_bundle(data.decode("utf-8-sig")), trusted)
    except ValueError as error:
        print_json({"ok": False, "fault": str(error)}) if as_json else say(f"FAILED: {error}.", color="red")
        raise SystemExit(1) from None
    if as_json:
        return print_json(result)
    rows = [
        [
            entry["record"],
            entry.get("status") or f"({entry['kind']})",
            f"{entry['stream']} #{entry['stream_sequence']}" if "stream" in entry else None,
            entry.get("message_id"),
            entry["stored_at_ns"] and format_time(entry["stored_at_ns"]),
        ]
        for entry in result["entries"]
    ]
    if rows:
        print_table(["record", "status", "message", "message id", "stored"], rows)
    for step in result["growth"]:
        say(f"Log {step['log']} only grew, from {step['from']:,} to {step['to']:,} entries.")
    return say(f"OK: {plural(len(rows), 'entry', 'entries')} proved to be in the signed log.", color="green")
