"""Whether a writer may carry on from what a store holds. It must never sign over damage or a rollback."""

from collections.abc import Sequence
from typing import NamedTuple

from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.ledger.note import Checkpoint, Signer, Verifier
from nats_sinks.ledger.tree import Tree, leaf_hashes
from nats_sinks.records.record import Notice, Tombstone, decode_entry
from nats_sinks.store.contract import Store
from nats_sinks.store.state import SavedCheckpoint

_TOMBSTONE = b'{"schema":"nats_sinks.erased.'


class Break(NamedTuple):
    log: str
    why: str
    expected: str | None
    """The checkpoint in the state directory."""
    found: str | None
    """The last checkpoint in the store."""


def leaves_of(lines: Sequence[bytes]) -> list[bytes]:
    """An erased record's leaf is the hash that its tombstone keeps. `verify` checks the receipt."""
    leaves = leaf_hashes(lines)
    for position, line in enumerate(lines):
        if line.startswith(_TOMBSTONE) and isinstance(entry := decode_entry(line), Tombstone):
            leaves[position] = entry.leaf_hash[:32].ljust(32, b"\0")
    return leaves


def contradiction(store: Store, log: str, note: str) -> str | None:
    """How the store's log fails to have grown from this checkpoint, if it does."""
    kept = Checkpoint.parse(note)
    commit = store.commit_before(log, kept.size)
    if commit is not None and (commit.size, commit.tree().root()) == (kept.size, kept.root):
        return None
    head = store.head(log)
    if head is None:
        return f"it is missing, though it had {kept.size} entries"
    if head.size < kept.size:
        return f"it has {head.size} entries, though it had {kept.size}"
    return f"its first {kept.size} entries are not the ones that were signed"


def _bad_head(store: Store, log: str, head: Commit, trusted: list[Verifier]) -> str | None:
    try:
        head.verify(log, trusted)
    except ValueError as error:
        return f"its last commit fails: {error}"
    before = store.commit_before(log, head.size - 1)
    tree = before.tree() if before else Tree()
    batch = next(store.batches(log, tree.size), None)
    if (
        batch is None
        or decode_commit(batch.commit or b"") != head
        or tree.extended(leaves_of(batch.lines)) != head.tree()
    ):
        return f"its last batch, up to entry {head.size - 1}, does not match its checkpoint"
    return None


def find_breaks(store: Store) -> list[Break]:
    """Compare each open log's last batch with its signature, and the log with the state directory."""
    # The state is read first: it only lags the store, also while other workers write.
    remembered = store.state.remembered()
    heads = {log: store.head(log) for log in store.logs()}
    # The keys are read last: a worker that starts with us makes its key before its first commit.
    trusted = store.state.trusted_keys()
    expected = [log for log, kept in remembered.items() if kept.store == store.describe()]
    key_lost = store.state.signer() is None
    breaks = []
    for log in sorted({*heads, *expected}):
        kept = remembered.get(log)
        if kept and kept.closed:
            continue
        head, note = heads.get(log), kept.checkpoint if kept else None
        why = contradiction(store, log, note) if note else None
        if head and key_lost:
            why = why or f"its signing key, {store.state.key_file}, is missing"
        elif head:
            why = why or _bad_head(store, log, head, trusted)
        if why:
            breaks.append(Break(log, why, note, head.checkpoint if head else None))
    return breaks


def refusal(store: Store, log: str, why: str) -> IntegrityError:
    return IntegrityError(
        f"Cannot go on with log {log} in {store.describe()}: {why}. Put back the right store, key or state "
        f"directory ({store.state.directory}); `nats-sink verify CONFIG` shows more. After a deliberate restore "
        "or a lost key, run `nats-sink recover CONFIG --accept`."
    )


def require_unbroken(store: Store) -> None:
    if breaks := find_breaks(store):
        raise refusal(store, breaks[0].log, breaks[0].why)


def require_sound_head(store: Store, log: str, head: Commit) -> None:
    if why := _bad_head(store, log, head, store.state.trusted_keys()):
        raise refusal(store, log, why)


def writable(store: Store) -> tuple[Signer, list[str]]:
    """The key, and the logs that may grow. A key is made only after the check, so never for a used log."""
    require_unbroken(store)
    closed = {log for log, kept in store.state.remembered().items() if kept.closed}
    return store.state.ensure_signer(), [log for log in store.logs() if log not in closed]


def discontinuities(breaks: list[Break]) -> list[Notice]:
    """To be committed in a new log: going on in a broken one would contradict checkpoints already given out."""
    return [Notice.of("discontinuity", **each._asdict()) for each in breaks]


def close_logs(store: Store, breaks: list[Break]) -> list[str]:
    """Call once the discontinuities are committed. Returns what to tell the operator."""
    for each in breaks:
        store.state.remember(SavedCheckpoint(each.log, store.describe(), each.found, closed=True))
    return [f"Closed log {each.log} and recorded the discontinuity: {each.why}." for each in breaks]
