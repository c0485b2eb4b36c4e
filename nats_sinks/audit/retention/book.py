"""All that decides whether a record may be erased, as the verified entries of the logs give it."""

import dataclasses
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from nats_sinks.accounting.history import HEALING
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.retention.holds import Hold, enter_hold, save_copy, saved_copies
from nats_sinks.audit.search import Progress, no_progress
from nats_sinks.audit.selection import without_values
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.records.record import Notice, Record, Ref
from nats_sinks.store import receipts
from nats_sinks.store.reader import Reader
from nats_sinks.store.routing import partners_of
from nats_sinks.store.several import named, other_stores
from nats_sinks.store.storage import Span
from nats_sinks.store.store import Store

END = "erasure_end"
_HOLD_KINDS = ("hold", "hold_release", "hold_review", "discontinuity", HEALING)
KINDS = (*_HOLD_KINDS, "letters_sent", receipts.KIND, END)


class Receipt(NamedTuple):
    """A receipt, without its list of records."""

    stored_at_ns: int
    size: int
    seen: dict[str, int] | None
    """The size of each log when its holds were read. None in version 1, which names no holds."""
    holds: frozenset[str]


class Book:
    def __init__(self, digest_key: bytes | None) -> None:
        self._digest_key = digest_key
        self.read_to: dict[str, int] = {}
        self._holds: dict[str, Hold] = {}
        self._releases: dict[str, tuple[Ref, Notice]] = {}
        self._losses: dict[str, str] = {}
        self._reviewed: set[str] = set()
        self._letters: dict[tuple[str, str], tuple[Ref, Notice]] = {}
        self._lasting: dict[Ref, Notice] = {}
        self._unended: dict[str, tuple[Ref, Notice]] = {}
        self._hold_sets: dict[frozenset[str], frozenset[str]] = {}
        self.receipts: dict[Ref, Receipt] = {}
        self.ended: set[str] = set()
        """Receipts whose erasure was carried through."""
        self.spared: set[str] = set()
        """Records that a receipt names, and that a later hold kept."""
        self.doubts: list[str] = []
        """Why other stores may have holds that are not known here."""

    # Reading

    def catch_up(self, reader: Reader, progress: Progress = no_progress) -> None:
        """Read every entry that is new since the last call. No index or column has a say in which are holds."""
        for log, size in self.read_to.items():
            if reader.sizes.get(log, 0) < size:
                raise IntegrityError(
                    f"Log {log} has lost entries since it was read. `nats-sink verify CONFIG` says more."
                )
        for log, size in reader.sizes.items():
            for lines in reader.scan(log, self.read_to.get(log, 0)):
                progress(len(lines))
                self._take_all(reader.notices_among(log, lines, KINDS))
            self.read_to[log] = size

    def start_from(self, sizes: Mapping[str, int], essentials: Mapping[Ref, Notice]) -> None:
        """Take what was verified up to these sizes, in place of reading it."""
        self._take_all(essentials.items())
        self.read_to = dict(sizes)

    def look_up(self, reader: Reader) -> None:
        """Read the holds that the index names. That is quick, and enough for all but erasing."""
        self._take_all(reader.notices(*_HOLD_KINDS))

    def look_up_receipts(self, reader: Reader) -> None:
        """Read those that the index names, beyond what was read."""
        for log, size in reader.sizes.items():
            self._take_all(reader.notices(receipts.KIND, END, within=Span(log, self.read_to.get(log, 0), size)))

    def look_up_letters(self, reader: Reader, config: Config) -> None:
        # The last notice speaks for one source only.
        self._take_all(reader.notices("letters_sent") if config.sources else reader.last_notices("letters_sent"))

    def _take_letters(self, ref: Ref, mark: Notice) -> None:
        source = mark.data["stream"], mark.data["consumer"]
        if source not in self._letters or _total_size(mark) >= _total_size(self._letters[source][1]):
            self._letters[source] = ref, mark

    def add_saved_copies(self, store: Store) -> None:
        """Add the holds that the state directory has and the logs have lost."""
        store_id = store.known_id()
        for hold in saved_copies(store, store_id, self._digest_key) if store_id else ():
            self._holds.setdefault(hold.id, hold)

    def add_shared(self, store: Store) -> None:
        """Add the holds that the config's other stores have for all, as this one may have been down or not there."""
        self.doubts = []
        if store.config.is_replica:  # It has what it was given.
            return
        for partner in partners_of(store):  # Also those that this config leaves out.
            self._adopt(saved_copies(store, partner, self._digest_key))
        with other_stores(store) as others:
            for other in others:
                try:
                    self._take_shared(other)
                except (CustodyError, OSError) as error:
                    self.doubts.append(named(other, error))

    def _adopt(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            if hold.is_shared and hold.state(time.time_ns()) == "active":
                self._holds.setdefault(hold.id, dataclasses.replace(hold, ref=None))

    def _take_shared(self, other: Store) -> None:
        theirs = Book(self._digest_key)
        theirs.add_saved_copies(other)
        with other.reader() as reader:
            theirs.look_up(reader)
        self._adopt(theirs.holds)
        for why in theirs.unreviewed.values():
            self.doubts.append(named(other, f"it lost entries ({why}). Run `nats-sink hold review CONFIG`."))

    def _take_all(self, notices: Iterable[tuple[Ref, Notice]]) -> None:
        for ref, notice in notices:
            self.take(ref, notice)

    def take(self, ref: Ref, notice: Notice) -> None:
        data: dict[str, Any] = notice.data
        if _matters_for_good(ref, notice):
            self._lasting[ref] = notice
        if notice.kind == "hold":
            hold = Hold.parse({"placed_at_ns": notice.stored_at_ns} | data, ref, self._digest_key)
            if hold.id not in self._holds or self._holds[hold.id].ref is None:
                self._holds[hold.id] = hold
        elif notice.kind == "hold_release":
            self._releases.setdefault(data["id"], (ref, notice))
        elif notice.kind == "discontinuity" and not (data["expected"] and data["expected"] == data["found"]):
            self._losses[str(ref)] = data["why"]
        elif notice.kind == HEALING and data["restored"]:
            self._losses[str(ref)] = "it lacked messages that the consumer had delivered, as after a restore"
        elif notice.kind == "hold_review":
            self._reviewed.update(data["covers"])
        elif notice.kind == "letters_sent":
            self._take_letters(ref, notice)
        elif notice.kind == receipts.KIND:
            holds = frozenset(data.get("holds", ()))
            shared = self._hold_sets.setdefault(holds, holds)  # Most receipts name the same holds.
            self.receipts[ref] = Receipt(notice.stored_at_ns, data["count"], data.get("seen"), shared)
            if "seen" in data and str(ref) not in self.ended:
                brief = {name: data[name] for name in ("count", "seen", "holds") if name in data}
                self._unended[str(ref)] = ref, replace(notice, data=brief)
        elif notice.kind == END:
            self.end(data["receipts"])
            self.spared.update(data["spared"])

    def end(self, names: Iterable[str]) -> None:
        """Note that the erasures of these receipts were carried through."""
        for name in names:
            self.ended.add(name)
            self._unended.pop(name, None)

    # Asking

    @property
    def has_unended_receipts(self) -> bool:
        return bool(self._unended)

    def essentials(self) -> dict[Ref, Notice]:
        """Return the notices from which a new book decides as this one does. They do not grow with the erasures."""
        return self._lasting | dict(self._letters.values()) | dict(self._unended.values())

    @property
    def holds(self) -> list[Hold]:
        for hold_id, (ref, notice) in self._releases.items():
            if hold := self._holds.get(hold_id):
                hold.release_ref, hold.release = ref, notice
        return sorted(self._holds.values(), key=lambda hold: hold.placed_at_ns)

    def active_holds(self) -> list[Hold]:
        now_ns = time.time_ns()
        return [hold for hold in self.holds if hold.state(now_ns) == "active"]

    @property
    def unreviewed(self) -> dict[str, str]:
        """The losses of entries, any of which may have been a hold, that nobody has reviewed. Each has its cause."""
        return {ref: why for ref, why in self._losses.items() if ref not in self._reviewed}

    def require_reviewed(self) -> None:
        for why in self.unreviewed.values():
            raise CustodyError(
                f"Nothing was erased, since the store lost entries ({why}), and holds may be among them. "
                "Check `nats-sink hold list CONFIG`, place any that it lacks, then run `nats-sink hold review CONFIG`."
            )
        if self.doubts:
            cause = "Nothing more was erased, since another store may have holds that cover this one."
            raise CustodyError("\n".join([cause, *self.doubts]))

    def has_sent_letter(self, log: str, record: Record) -> bool:
        """Say whether the daemon has seen this message acknowledged, which it is only once the DLQ has it."""
        _, mark = self._letters.get((record.stream, record.consumer), (None, None))
        if mark is None or record.log_index >= mark.data["sizes"].get(log, 0):
            return False
        return mark.data["through"] is None or record.stream_sequence <= mark.data["through"]

    # Writing, inside `maintenance`

    def reconcile(self, store: Store) -> list[Hold]:
        """Make the logs and the state directory have the same holds. Returns those that were entered again."""
        self.add_saved_copies(store)
        lost = [hold for hold in self.holds if hold.ref is None and not hold.release]
        for hold in lost:
            enter_hold(store, hold)
        for hold in self.holds:
            save_copy(store, hold)
        return lost


def _matters_for_good(ref: Ref, notice: Notice) -> bool:
    if notice.kind == END:  # One that ends its own log's receipts is implied by their absence from `essentials`.
        return bool(notice.data["spared"]) or any(Ref.parse(name).log != ref.log for name in notice.data["receipts"])
    return bool(notice.data["restored"]) if notice.kind == HEALING else notice.kind in _HOLD_KINDS


def _total_size(mark: Notice) -> tuple[int, int]:
    return sum(mark.data["sizes"].values()), mark.stored_at_ns


def _current_book(store: Store, book: Book | None = None) -> Book:
    book = book or Book(None)
    book.look_up(store.log.reader())
    return book


def restore_holds(store: Store) -> list[Hold]:
    """Enter again the holds that only the state directory has, and copy the others there."""
    book = _current_book(store)
    book.add_saved_copies(store)
    if all(hold.ref for hold in book.holds):
        return book.reconcile(store)  # It enters nothing, so it needs no lock.
    with store.log.maintenance():
        return _current_book(store).reconcile(store)


def require_reviewed(store: Store) -> None:
    """Tell of holds that may be lost, also when there is nothing to erase."""
    with store.log.maintenance():
        (book := _current_book(store)).reconcile(store)
    book.require_reviewed()


class NoSuchHold(CustodyError):
    def __init__(self, hold_id: str) -> None:
        super().__init__(f"There is no hold {hold_id}. `nats-sink hold list CONFIG` gives their ids.")


def by_id(books: Mapping[str, Book]) -> list[tuple[Hold, list[str]]]:
    """Return each hold of several stores once, oldest first, with the names of those in which it is in force."""
    found: dict[str, tuple[Hold, list[str]]] = {}
    now_ns = time.time_ns()
    for name, book in books.items():
        for hold in book.holds:
            _, names = found.setdefault(hold.id, (hold, []))
            if hold.state(now_ns) == "active":
                found[hold.id] = hold, [*names, name]
    return sorted(found.values(), key=lambda each: each[0].placed_at_ns)


def release_hold(store: Store, hold_id: str, authority: str, reason: str | None) -> bool:
    """End a hold in one store. False if it was released already."""
    store.require_logs()
    shared = Book(None)
    shared.add_shared(store)
    with store.log.maintenance():
        book = _current_book(store, shared)
        book.reconcile(store)
        if not (hold := next((hold for hold in book.holds if hold.id == hold_id), None)):
            raise NoSuchHold(hold_id)
        if hold.release:
            return False
        secrets = _encrypted_values(store, [hold])
        authority, reason = without_values(authority, secrets), reason and without_values(reason, secrets)
        hold.release = Notice.of("hold_release", id=hold_id, authority=authority, reason=reason)
        store.log.add_notices([hold.release])
        save_copy(store, hold)
    return True


def _encrypted_values(store: Store, holds: list[Hold]) -> list[str]:
    """Return the values that the log has only encrypted, and that no text in it may quote."""
    keys = ReaderKeys(store.config)
    opened = [Hold.parse(hold.data, hold.ref, keys.digest_key) for hold in holds if hold.data.get("encrypted")]
    return [value for hold in opened for value in hold.scope.values()]


def review_holds(store: Store, authority: str, reason: str) -> tuple[int, list[Hold]]:
    """Confirm that the holds are complete. Returns how many losses that covers, and the holds in force."""
    store.require_logs()
    with store.log.maintenance():
        book = _current_book(store)
        book.reconcile(store)
        covers, holds = list(book.unreviewed), book.active_holds()
        if covers:
            ids, secrets = [hold.id for hold in holds], _encrypted_values(store, book.holds)
            authority, reason = without_values(authority, secrets), without_values(reason, secrets)
            store.log.add_notices(
                [Notice.of("hold_review", covers=covers, holds=ids, authority=authority, reason=reason)]
            )
    return len(covers), holds
