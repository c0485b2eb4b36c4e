"""Proof bundles: made from a store, and checked with nothing but a public key."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from nats_sinks.audit.subtrees import SubtreeRoots
from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.commit import log_of
from nats_sinks.ledger.note import Checkpoint, Verifier, verify_note
from nats_sinks.ledger.proofs import Proof, consistency_spans, inclusion_spans, verify_consistency, verify_inclusion
from nats_sinks.records.record import Notice, Ref, Tombstone, decode_entry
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
    heads = reader.signed_heads()
    roots = {log: SubtreeRoots(reader.storage, log) for log in heads}
    bundle = Bundle([], [])
    for ref, line in lines.items():
        if not (head := heads.get(ref.log)):
            raise IntegrityError(f"No trusted key signs log {ref.log}, so {ref} cannot be proved.")
        hashes = roots[ref.log].of(inclusion_spans(ref.index, head.size))
        bundle.entries.append(Inclusion(line.decode(), Proof(ref.index, hashes, head.checkpoint).text()))
    for note in earlier_notes:
        earlier = Checkpoint.parse(note)
        log = log_of(earlier.origin)
        if why := "it is not in this store" if log not in heads else contradiction(reader.storage, log, note):
            raise IntegrityError(f"Log {log} did not grow from that checkpoint: {why}.")
        hashes = roots[log].of(consistency_spans(earlier.size, heads[log].size))
        bundle.growth.append(Growth(note, heads[log].checkpoint, hashes))
    try:  # A forged tombstone or checkpoint must show now, and not on the auditor's desk.
        if reader.trusted:
            check_bundle(bundle, reader.trusted)
    except ValueError as error:
        raise IntegrityError(f"The proof would fail: {error}. `nats-sink verify CONFIG` says more.") from None
    return bundle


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


def _signed(note: str, trusted: Sequence[Verifier]) -> Checkpoint:
    verify_note(note, trusted)
    checkpoint = Checkpoint.parse(note)
    if log_of(checkpoint.origin) == checkpoint.origin:
        raise ValueError("its checkpoint is not of one of our logs")
    return checkpoint


def check_bundle(bundle: Bundle, trusted: Sequence[Verifier]) -> dict[str, Any]:
    """What it proves, without content. Raises ValueError, naming the first part that fails."""
    proved: dict[Ref, bytes] = {}
    entries, growth = [], []
    for number, item in enumerate(bundle.entries, 1):
        try:
            proof, line = Proof.parse(item.proof), item.entry.encode()
            head = _signed(proof.checkpoint, trusted)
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
        about = ("kind",) if isinstance(entry, Notice) else ("status", "stream", "stream_sequence", "message_id")
        entries.append({"record": str(ref)} | {name: getattr(entry, name, None) for name in (*about, "stored_at_ns")})
    for ref in tombstones.uncovered():
        raise ValueError(f"{ref} is erased, and the bundle has no receipt for that")
    for step in bundle.growth:
        earlier, later = _signed(step.earlier, trusted), _signed(step.later, trusted)
        if earlier.origin != later.origin:
            raise ValueError("two checkpoints that it compares are of different logs")
        verify_consistency(earlier.size, later.size, step.hashes, earlier.root, later.root)
        growth.append({"log": log_of(later.origin), "from": earlier.size, "to": later.size})
    return {"ok": True, "entries": entries, "growth": growth}
