from pathlib import Path
from typing import Any

import click

from nats_sinks.audit.bundle import MAX_BUNDLE_BYTES, check_bundle, parse_bundle
from nats_sinks.audit.package.check import check_package
from nats_sinks.cli.options import KEY, with_attesters, with_format, with_public_keys
from nats_sinks.cli.output import plural, print_json, print_table, say
from nats_sinks.common.times import format_time
from nats_sinks.config.base import refuse_utf16
from nats_sinks.ledger.attestation import Attester
from nats_sinks.ledger.note import Verifier


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@with_public_keys(required=True)
@click.option("--packager-key", type=KEY, help="For a package that was made with --sign-with: that public key.")
@with_attesters
@with_format
def command(
    file: Path, trusted: list[Verifier], packager_key: list[Verifier] | None, required: list[Attester], as_json: bool
) -> None:
    """Check a proof bundle or a package offline, with the public key alone.

    \b
    Examples:
      nats-sink verify-proof evt-7.proof --key signing.pub
      nats-sink verify-proof case-12.zip --key signing.pub --witness witness.pub --tsa-ca tsa-root.pem
    """
    try:
        with file.open("rb") as opened:
            # A look that leaves the bytes there, as the file may be a pipe.
            if is_package := opened.peek(2).startswith(b"PK") or file.suffix.lower() == ".zip":
                if not opened.seekable():
                    raise click.UsageError("A package cannot be read from a pipe. Save it, and name the file.")
                result = check_package(opened, trusted, packager_key or trusted, required)
            elif packager_key:
                raise click.UsageError(f"--packager-key is for a package, and {file} is no zip file.")
            elif len(data := opened.read(MAX_BUNDLE_BYTES + 1)) > MAX_BUNDLE_BYTES:
                raise ValueError(f"it is larger than {MAX_BUNDLE_BYTES} bytes, which no proof bundle is")
            else:
                refuse_utf16(data, str(file))
                result = check_bundle(parse_bundle(data.decode("utf-8-sig")), trusted, required)
    except ValueError as error:
        print_json({"ok": False, "fault": str(error)}) if as_json else say(f"FAILED: {error}.", color="red")
        raise SystemExit(1) from None
    if as_json:
        print_json(result)
    elif is_package:
        _print_package(result)
    else:
        _print_bundle(result)


def _print_history(result: dict[str, Any]) -> None:
    for step in result["growth"]:
        say(f"Log {step['log']} only grew, from {step['from']:,} to {step['to']:,} entries.")
    for each in result.get("witnessed", ()):
        say(f"Every entry was in the log by {format_time(each['at_ns'], 'seconds')}, as {each['by']} has signed.")
    if unchecked := ", ".join(result.get("witnesses_not_checked", ())):
        say(f"It also has signatures in the name of {unchecked}. Not checked: --witness and --tsa-ca do that.")


def _print_package(result: dict[str, Any]) -> None:
    say(f"Made {format_time(result['made_at_ns'], 'seconds')} by {result['by']}, signed by {result['signed_by']}.")
    say(f"Asked for: {result['question']}.")
    _print_history(result)
    if result["decrypted"]:
        bodies = plural(result["decrypted"], "decrypted body", "decrypted bodies")
        say(f"Only the package's signature vouches for {bodies}. The log signs the encrypted form.", color="yellow")
    found = f"{plural(result['records'], 'record')} and {plural(result['artifacts'], 'artifact')}"
    say(f"OK: the package is whole, with {found} proved to be in the signed log.", color="green")


def _print_bundle(result: dict[str, Any]) -> None:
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
    _print_history(result)
    say(f"OK: {plural(len(rows), 'entry', 'entries')} proved to be in the signed log.", color="green")
