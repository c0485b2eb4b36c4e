"""Proof bundles: made from a store, and checked with nothing but a public key."""

import json
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from nats_sinks.audit.subtrees import SubtreeRoots
from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.commit import log_of
from nats_sinks.ledger.note import Checkpoint, Verifier, verify_note
from nats_sinks.ledger.proofs import Proof, consistency_spans, inclusion_spans, verify_consistency, verify_inclusion
from nats_sinks.records.record import Entry, Notice, Ref, Tombstone, decode_entry
from nats_sinks.store.checks import contradiction, hash_lines
from nats_sinks.store.reader import Reader
from nats_sinks.store.receipts import TombstoneCheck

MAX_BUNDLE_BYTES = 256 * 2**20


class Inclusion(Struct, forbid_unknown_fields=True):
    entry: str
    """The line, exactly."""
    proof: str


class Growth(Struct, forbid_unknown_fields=True):
    earlier: str
    later: str
    hashes: list[bytes]


class Bundle(Struct, tag_field="schema", tag="nats_sinks.proof.v1", forbid_unknown_fields=True):
    entries: list[Inclusion]
    growth: list[Growth]


class Prover:
    """Makes bundles against one checkpoint of each log. Those of neighbouring entries share their work."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self.notes = reader, notes_to_prove_against(reader)
        self._sizes = {log: Checkpoint.parse(note).size for log, note in self.notes.items()}
        self._roots = {log: SubtreeRoots(reader.storage, log) for log in self.notes}

    def bundle(self, lines: Mapping[Ref, bytes], earlier_notes: Sequence[str] = ()) -> Bundle:
        bundle = Bundle([self._inclusion(*each) for each in lines.items()], list(map(self._growth, earlier_notes)))
        try:  # A forged tombstone or checkpoint must show now, and not on the auditor's desk.
            if self._reader.trusted:
                check_bundle(bundle, self._reader.trusted)
        except ValueError as error:
            raise IntegrityError(f"The proof would fail: {error}. `nats-sink verify CONFIG` says more.") from None
        return bundle

    def _inclusion(self, ref: Ref, line: bytes) -> Inclusion:
        if ref.log not in self.notes:
            raise IntegrityError(f"No trusted key signs log {ref.log}, so {ref} cannot be proved.")
        hashes = self._roots[ref.log].of(inclusion_spans(ref.index, self._sizes[ref.log]))
        return Inclusion(line.decode(), Proof(ref.index, hashes, self.notes[ref.log]).text())

    def _growth(self, note: str) -> Growth:
        earlier = Checkpoint.parse(note)
        log = log_of(earlier.origin)
        why = contradiction(self._reader.storage, log, note) if log in self.notes else "it is not in this store"
        if why:
            raise IntegrityError(f"Log {log} did not grow from that checkpoint: {why}.")
        return Growth(note, self.notes[log], self._roots[log].of(consistency_spans(earlier.size, self._sizes[log])))


def notes_to_prove_against(reader: Reader) -> dict[str, str]:
    """Return, by log, the signed checkpoint to which the proofs of `prove` and `package` lead."""
    return {log: head.checkpoint for log, head in reader.signed_heads().items()}


def make_bundle(reader: Reader, refs: Sequence[Ref], earlier_notes: Sequence[str] = ()) -> Bundle:
    """Prove entries, and growth from earlier checkpoints.

    An erased record is proved by its tombstone and receipt; one that has shrunk, by the receipt alone.
    """
    lines = {ref: reader.line(ref) for ref in refs}
    for ref, line in list(lines.items()):
        if isinstance(entry := decode_entry(line), Tombstone):
            lines[entry.receipt] = reader.line(entry.receipt)
            if not entry.leaf_hash:
                del lines[ref]
    return Prover(reader).bundle(lines, earlier_notes)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) != len(pairs):
        raise ValueError("it is not a proof bundle: it has a key twice")
    return members


def parse_bundle(text: str) -> Bundle:
    """Raises ValueError."""
    try:
        bundle = msgspec.json.decode(text, type=Bundle)
    except NOT_JSON as error:
        raise ValueError(f"it is not a proof bundle: {error}") from None
    # The decoder passes over a repeated key, a missing schema and loose base64. Another reader might not.
    if json.loads(text, object_pairs_hook=_unique_keys) != msgspec.to_builtins(bundle):
        raise ValueError("it is not a proof bundle: it lacks its schema, or has malformed base64")
    if not (bundle.entries or bundle.growth):
        raise ValueError("it proves nothing")
    return bundle


def check_note(note: str, trusted: Sequence[Verifier]) -> Checkpoint:
    """Return the checkpoint of a note in a bundle or a package. Raises ValueError unless it is to be trusted."""
    verify_note(note, trusted)
    checkpoint = Checkpoint.parse(note)
    if log_of(checkpoint.origin) == checkpoint.origin:
        raise ValueError("its checkpoint is not of one of our logs")
    return checkpoint


class Proved(NamedTuple):
    entries: dict[Ref, Entry]
    growth: list[dict[str, Any]]
    notes: set[str]
    """The checkpoints to which its proofs lead."""


def check_bundle(bundle: Bundle, trusted: Sequence[Verifier]) -> dict[str, Any]:
    """Say what it proves, without content. Raises ValueError, naming the first part that fails."""
    proved, entries = proved_by(bundle, trusted), []
    for ref, entry in proved.entries.items():
        about = ("kind",) if isinstance(entry, Notice) else ("status", "stream", "stream_sequence", "message_id")
        entries.append({"record": str(ref)} | {name: getattr(entry, name, None) for name in (*about, "stored_at_ns")})
    return {"ok": True, "entries": entries, "growth": proved.growth}


def proved_by(bundle: Bundle, trusted: Sequence[Verifier]) -> Proved:
    """Raises ValueError, naming the first part that fails."""
    signed = cache(partial(check_note, trusted=trusted))
    proved: dict[Ref, bytes] = {}
    result = Proved({}, [], set())
    for number, item in enumerate(bundle.entries, 1):
        try:
            proof, line = Proof.parse(item.proof), item.entry.encode()
            head = signed(proof.checkpoint)
            result.notes.add(proof.checkpoint)
            verify_inclusion(hash_lines([line]).leaves[0], proof.index, head.size, proof.hashes, head.root)
            if proved.setdefault(Ref(log_of(head.origin), proof.index), line) != line:
                raise ValueError("another entry has its index")
        except ValueError as error:
            raise ValueError(f"entry {number} of the bundle fails: {error}") from None
    tombstones = TombstoneCheck(lambda receipt: decode_entry(proved.get(receipt, b"")))
    for ref, line in proved.items():
        if (entry := decode_entry(line)) is None or entry.log_index != ref.index:
            raise ValueError(f"{ref} is not an entry that this version can read")
        if isinstance(entry, Tombstone):
            tombstones.add(ref.log, [(entry, line)])
        result.entries[ref] = entry
    for ref in tombstones.uncovered():
        raise ValueError(f"{ref} is erased, and the bundle has no receipt for that")
    for step in bundle.growth:
        earlier, later = signed(step.earlier), signed(step.later)
        if earlier.origin != later.origin:
            raise ValueError("two checkpoints that it compares are of different logs")
        verify_consistency(earlier.size, later.size, step.hashes, earlier.root, later.root)
        result.growth.append({"log": log_of(later.origin), "from": earlier.size, "to": later.size})
        result.notes.add(step.later)
    return result
