"""Reads back the checkpoints that someone kept."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.config.base import read_text
from nats_sinks.errors import ConfigError, CustodyError
from nats_sinks.ledger.commit import log_of
from nats_sinks.ledger.note import Checkpoint
from nats_sinks.store.several import other_stores
from nats_sinks.store.store import Store

MAX_CHECKPOINT_FILE_BYTES = 16 * 2**20

_NOTE = re.compile("^[^\n]+\n[0-9]+\n[^\n]+\n\n(?:\u2014 [^\n]+\n)+", re.MULTILINE)


class _Head(msgspec.Struct):
    note: str


class _AsJson(msgspec.Struct):
    """What `checkpoint --format json` prints. Only the notes are signed, so only they count."""

    checkpoints: list[_Head]


def read_checkpoints(path: Path) -> list[str]:
    """Every checkpoint in the file. One that cannot be read must not be passed over, as it would check nothing."""
    text = read_text(path, "the checkpoint file", MAX_CHECKPOINT_FILE_BYTES)
    with suppress(*NOT_JSON):
        text = "\n".join(each.note for each in msgspec.json.decode(text, type=_AsJson).checkpoints)
    text = "\n".join(map(str.strip, text.split("\n"))) + "\n"
    notes = _NOTE.findall(text)
    try:
        if not notes or _NOTE.sub("", text).strip():
            raise ValueError("it has text that is no signed note")
        for note in notes:
            Checkpoint.parse(note)
    except ValueError as error:
        raise ConfigError(
            f"{path} is no checkpoint file: {error}. Save the output of `nats-sink checkpoint`."
        ) from None
    return notes


def log_of_note(note: str) -> str:
    return log_of(Checkpoint.parse(note).origin)


def _logs_of(store: Store) -> set[str]:
    """Return the logs that a store has, or should have."""
    logs = set[str]()
    with suppress(CustodyError, OSError):  # Whoever reads the store says what is wrong with it.
        logs.update(saved.log for saved in store.saved_here())
        logs.update(store.storage.logs() if store.storage.exists() else ())
    return logs


def without_others_notes(store: Store, notes: Sequence[str]) -> list[str]:
    """Leave out the notes of the config's other stores, so that one file serves with any --store."""
    if not (notes and store.config.whole.stores):
        return list(notes)
    with other_stores(store) as others:
        theirs = set[str]().union(*map(_logs_of, others)) - _logs_of(store)
    return [note for note in notes if log_of_note(note) not in theirs]


def share_out(store: Store, notes: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the notes for each of the members, by name, and those of a log that none of several has."""
    if not store.config.stores:
        return {store.config.store_name: without_others_notes(store, notes)}, []
    logs = {each.config.store_name: _logs_of(each) if notes else set() for each in store.members}
    shares = {name: [note for note in notes if log_of_note(note) in logs[name]] for name in logs}
    return shares, [note for note in notes if not any(note in share for share in shares.values())]
