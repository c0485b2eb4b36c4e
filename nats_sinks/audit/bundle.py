"""Proof bundles: made from a store, and checked with nothing but a public key."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from nats_sinks.audit.subtrees import SubtreeRoots
from nats_sinks.audit.witnessing.entries import Attestations
from nats_sinks.audit.witnessing.proved import Attested, Outsiders
from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.attestation import Attester, attesters_named_in, merged
from nats_sinks.ledger.commit import log_of
from nats_sinks.ledger.note import Checkpoint, UnknownKey, Verifier, split_note, verify_note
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
    """Makes bundles against the head of each log. Those of neighbouring entries share their work.

    A proof leads to the last cosigned checkpoint instead, if that has the entry. Each attested checkpoint comes
    with the proof that the head grew from it.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self.notes = reader, {log: head.checkpoint for log, head in reader.signed_heads().items()}
        self._sizes, self._known = reader.sizes, Attestations(reader)
        self.cosigned = {log: note for log in self.notes if (note := self._last_cosigned(log))}
        self._cosigned_sizes = {log: Checkpoint.parse(note).size for log, note in self.cosigned.items()}
        self.attested: Counter[str] = Counter()
        """For how many of the entries so far each attester has signed."""
        self._roots = {log: SubtreeRoots(reader.storage, log) for log in self.notes}

    def _last_cosigned(self, log: str) -> str | None:
        """It has no timestamp, which is too large to repeat for each entry, and needs no other key than the head."""
        name, signature = split_note(self.notes[log])[1][0]
        for note in reversed(self._known.notes(log, timestamps=False)):
            their_name, theirs = split_note(note)[1][0]
            if (their_name, theirs[:4]) == (name, signature[:4]):
                return note
        return None

    def _attested_notes(self, refs: Collection[Ref]) -> Iterator[str]:
        """Yield each witness's last note, and the earliest timestamp that has all of a log's entries."""
        for log in dict.fromkeys(ref.log for ref in refs):
            indexes = [ref.index for ref in refs if ref.log == log]
            for by in self._known.attesters:
                size = self._known.size(by, log)
                self.attested[by] += sum(index < size for index in indexes)
            if notes := self._known.notes(log):
                yield from filter(None, [self._known.first_timestamp(Ref(log, max(indexes))), *notes])

    def bundle(self, lines: Mapping[Ref, bytes], earlier_notes: Sequence[str] = ()) -> Bundle:
        entries = [self._inclusion(*each) for each in lines.items()]
        bundle = Bundle(entries, list(map(self._growth, [*earlier_notes, *merged(self._attested_notes(lines))])))
        try:  # A forged tombstone or checkpoint must show now, and not on the auditor's desk.
            if self._reader.trusted:
                check_bundle(bundle, self._reader.trusted)
        except ValueError as error:
            raise IntegrityError(f"The proof would fail: {error}. `nats-sink verify CONFIG` says more.") from None
        return bundle

    def _inclusion(self, ref: Ref, line: bytes) -> Inclusion:
        if ref.log not in self.notes:
            raise IntegrityError(f"No trusted key signs log {ref.log}, so {ref} cannot be proved.")
        note, size = self.notes[ref.log], self._sizes[ref.log]
        if ref.index < self._cosigned_sizes.get(ref.log, 0):
            note, size = self.cosigned[ref.log], self._cosigned_sizes[ref.log]
        hashes = self._roots[ref.log].of(inclusion_spans(ref.index, size))
        return Inclusion(line.decode(), Proof(ref.index, hashes, note).text())

    def _growth(self, note: str) -> Growth:
        earlier = Checkpoint.parse(note)
        log = log_of(earlier.origin)
        why = contradiction(self._reader.storage, log, note) if log in self.notes else "it is not in this store"
        if why:
            raise IntegrityError(f"Log {log} did not grow from that checkpoint: {why}.")
        return Growth(note, self.notes[log], self._roots[log].of(consistency_spans(earlier.size, self._sizes[log])))


def lines_to_prove(reader: Reader, refs: Sequence[Ref]) -> dict[Ref, bytes]:
    """Read the entries that prove these.

    An erased record is proved by its tombstone and receipt; one that has shrunk, by the receipt alone.
    """
    lines = {ref: reader.line(ref) for ref in refs}
    for ref, line in list(lines.items()):
        if isinstance(entry := decode_entry(line), Tombstone):
            lines[entry.receipt] = reader.line(entry.receipt)
            if not entry.leaf_hash:
                del lines[ref]
    return lines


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
    attested: Attested


def check_bundle(bundle: Bundle, trusted: Sequence[Verifier], required: Sequence[Attester] = ()) -> dict[str, Any]:
    """Say what it proves, without content. Raises ValueError, naming the first part that fails."""
    proved, entries = proved_by(bundle, trusted), []
    for ref, entry in proved.entries.items():
        about = ("kind",) if isinstance(entry, Notice) else ("status", "stream", "stream_sequence", "message_id")
        entries.append({"record": str(ref)} | {name: getattr(entry, name, None) for name in (*about, "stored_at_ns")})
    outsiders = Outsiders(required)
    outsiders.require_of(proved.attested)
    return {"ok": True, "entries": entries, "growth": proved.growth} | outsiders.summary()


def proved_by(bundle: Bundle, trusted: Sequence[Verifier]) -> Proved:
    """Raises ValueError, naming the first part that fails."""
    signed = cache(partial(check_note, trusted=trusted))
    proved: dict[Ref, bytes] = {}
    result = Proved({}, [], set(), Attested())
    for number, item in enumerate(bundle.entries, 1):
        try:
            proof, line = Proof.parse(item.proof), item.entry.encode()
            head = signed(proof.checkpoint)
            result.notes.add(proof.checkpoint)
            result.attested.add_entry(proof.checkpoint, head, proof.index)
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
        try:
            earlier, is_ours = signed(step.earlier), True
        except UnknownKey:
            if not attesters_named_in(step.earlier):
                raise
            earlier, is_ours = Checkpoint.parse(step.earlier), False  # Its attester's word needs no old key of ours.
        later = signed(step.later)
        if earlier.origin != later.origin:
            raise ValueError("two checkpoints that it compares are of different logs")
        verify_consistency(earlier.size, later.size, step.hashes, earlier.root, later.root)
        result.attested.add_growth(step.earlier, earlier, later)
        if is_ours:
            result.growth.append({"log": log_of(later.origin), "from": earlier.size, "to": later.size})
        result.notes.add(step.later)
    return result
