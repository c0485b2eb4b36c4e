"""Whether outsiders have signed the entries of a proof bundle. A fault raises ValueError."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nats_sinks.ledger.attestation import TIMESTAMP_NAME, Attester, WitnessKey, attesters_named_in
from nats_sinks.ledger.commit import log_of
from nats_sinks.ledger.note import Checkpoint


class Attested:
    """The checkpoints of one bundle, and how its proofs join them.

    Two that the same checkpoint grew from agree on every entry that both have.
    """

    def __init__(self) -> None:
        self.notes: dict[str, Checkpoint] = {}
        self.last_entries: dict[Checkpoint, int] = {}
        """The highest index that is proved to be in each."""
        self._later: defaultdict[Checkpoint, set[Checkpoint]] = defaultdict(set)

    def add_entry(self, note: str, checkpoint: Checkpoint, index: int) -> None:
        self.notes[note] = checkpoint
        self.last_entries[checkpoint] = max(index, self.last_entries.get(checkpoint, 0))

    def add_growth(self, earlier_note: str, earlier: Checkpoint, later: Checkpoint) -> None:
        self.notes[earlier_note] = earlier
        self._later[earlier].add(later)

    def agree(self, one: Checkpoint, other: Checkpoint) -> bool:
        return not {one, *self._later[one]}.isdisjoint({other, *self._later[other]})


class Outsiders:
    """Requires some attesters of one bundle after another."""

    def __init__(self, required: Sequence[Attester]) -> None:
        self._required = required
        self._signed_by_ns: dict[str, int] = {}
        self._named: set[str] = set()

    def require_of(self, bundle: Attested) -> None:
        self._named.update(name for note in bundle.notes for name in attesters_named_in(note))
        for attester in self._required:
            times = {note: attester.attested_at_ns(note) for note in bundle.notes}
            signed = [(at_ns, bundle.notes[note]) for note, at_ns in times.items() if at_ns is not None]
            for checkpoint, index in bundle.last_entries.items():
                covering = [at_ns for at_ns, each in signed if index < each.size and bundle.agree(each, checkpoint)]
                if not covering:
                    raise ValueError(f"entry {log_of(checkpoint.origin)}:{index} is not signed by {attester.label}")
                self._signed_by_ns[attester.label] = max(min(covering), self._signed_by_ns.get(attester.label, 0))

    def summary(self) -> dict[str, Any]:
        """Say by when each had signed all the entries, and whose other signatures were not checked."""
        if self._required and not self._signed_by_ns:
            raise ValueError("it has no entry that a witness or a timestamp could vouch for")
        checked = {each.name if isinstance(each, WitnessKey) else TIMESTAMP_NAME for each in self._required}
        found = {
            "witnessed": [{"by": by, "at_ns": at_ns} for by, at_ns in self._signed_by_ns.items()],
            "witnesses_not_checked": sorted(self._named - checked),
        }
        return {key: value for key, value in found.items() if value}
