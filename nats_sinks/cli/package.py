import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click

from nats_sinks.audit.actions import action
from nats_sinks.audit.checkpoints import without_others_notes
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.package.make import Packager
from nats_sinks.audit.search import Search
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.entering import enter_in_each, with_grounds
from nats_sinks.cli.options import (
    require_place_for,
    require_some_key,
    with_checkpoints,
    with_decrypt,
    with_format,
    with_store_to_read,
)
from nats_sinks.cli.output import plural, print_json, progress_bar, say
from nats_sinks.cli.selecting import with_selection
from nats_sinks.cli.witnessing import say_what_is_unwitnessed
from nats_sinks.common.durable import open_private
from nats_sinks.config.base import read_text
from nats_sinks.errors import ConfigError
from nats_sinks.ledger.note import Signer
from nats_sinks.store.several import require_every_store
from nats_sinks.store.store import Store


@click.command()
@with_store_to_read
@with_selection
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="A new zip file.")
@with_decrypt
@with_checkpoints
@with_grounds
@click.option("--sign-with", type=click.Path(path_type=Path), help="A key of `keys make packager`, not the store's.")
@with_format
def command(
    store: Store,
    *,
    selection: Selection,
    output: Path,
    keys: ReaderKeys,
    checkpoints: list[str],
    authority: str | None,
    reason: str | None,
    sign_with: Path | None,
    as_json: bool,
) -> None:
    """Write one zip of records, proofs and artifacts, for a third party.

    It has a report, and a signed manifest of what was asked and found. `verify-proof` checks it offline.

    \b
    Examples:
      nats-sink package nats-sink.toml --where track_id=TRACK-9001 -o case-12.zip --reason "Case 12"
      nats-sink package nats-sink.toml --subject 'mission.>' --since 2027-01-01 --decrypt -o january.zip
    """
    if selection.takes_all:
        raise click.UsageError("Say what to package: --where, --field with --value, --subject, --since or --until.")
    require_place_for(output, store)
    require_every_store(store)
    require_some_key(store)
    signer = _signer(store, sign_with)
    with (
        _new_file(output) as file,
        store.reader() as reader,
        progress_bar("Packaging", store) as progress,
    ):
        packager = Packager(store, Search(reader, keys, progress), selection, authority=authority, reason=reason)
        digest = packager.write(file, output.parent, signer, without_others_notes(store, checkpoints))
    found = packager.manifest
    say_what_is_unwitnessed(store, packager.prover.attested, found.records)
    notice = action("package", selection, authority, reason, package=digest, decrypt=keys.decrypt)
    entered = enter_in_each(store, notice, packager.counts_by_log)
    if as_json:
        counts = {name: getattr(found, name) for name in ("records", "artifacts", "encrypted", "decrypted")}
        print_json({"file": str(output), "package": digest, **counts, "entered": entered})
        return
    say(f"Wrote {output}, with {plural(found.records, 'record')} and {plural(found.artifacts, 'artifact')}.")
    if found.decrypted:
        say(f"It holds {plural(found.decrypted, 'encrypted body', 'encrypted bodies')} in plain, and no key.")
    elif found.encrypted:
        say(f"It cannot show {plural(found.encrypted, 'encrypted body', 'encrypted bodies')} without --decrypt.")


def _signer(store: Store, key_file: Path | None) -> Signer:
    advice = "Make a key of your own with `nats-sink keys make packager -o FILE`, and pass --sign-with FILE"
    if key_file:
        try:
            return Signer.parse(read_text(key_file, "the packager's key"))
        except ValueError as error:
            raise ConfigError(f"--sign-with: {key_file} is no signing key: {error}. {advice}.") from None
    signer = store.state.signer() if os.access(store.state.key_file, os.R_OK) else None
    if signer is None:
        raise ConfigError(f"A package is signed, and there is no key to read at {store.state.key_file}. {advice}.")
    return signer


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    """Open a new file, which is gone again if the block fails."""
    try:
        file = open(path, "xb", opener=open_private)  # noqa: SIM115
    except FileExistsError:
        raise click.UsageError(f"{path} exists. Give --output a new file.") from None
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink()
        raise
