"""Gathers what the report says. What the reader may not see is dropped here, so no template can show it."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from nats_sinks.audit.coverage import open_census
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.lineage import redacted
from nats_sinks.audit.report.counting import MessageCounts
from nats_sinks.audit.report.graph import lay_out
from nats_sinks.audit.report.history import History
from nats_sinks.audit.report.markings import Markings
from nats_sinks.audit.report.wording import moment
from nats_sinks.audit.retention.book import Book, by_id
from nats_sinks.audit.retention.holds import Hold
from nats_sinks.audit.retention.plan import Judge
from nats_sinks.audit.search import DAMAGED_CONTENT, Search, records_of
from nats_sinks.audit.selection import Selection, without_values
from nats_sinks.audit.series import has_findings
from nats_sinks.audit.trace import Tracer
from nats_sinks.audit.verify import Verification, verify
from nats_sinks.audit.witnessing.check import WitnessCheck
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError, StoreUnavailable
from nats_sinks.ledger.attestation import Attester
from nats_sinks.store import receipts
from nats_sinks.store.digest_key import is_stores_key
from nats_sinks.store.reader import Reader
from nats_sinks.store.store import Store

MAX_EVENTS = 200
_DEPTH = 20


@dataclass
class Facts:
    stream: str
    made_at_ns: int
    show_values: bool
    verification: Verification
    markings: Markings
    history: History = field(default_factory=History)
    coverage: dict[str, Any] | None = None
    holds: list[dict[str, Any]] = field(default_factory=list)
    erasures: list[tuple[str, str, int]] = field(default_factory=list)
    """Day, rules and count, newest first."""
    overdue: int = 0
    """Records that have expired, and that nothing keeps."""
    needs_review: bool = False
    lineage: dict[str, Any] | None = None
    out_of_reach: list[str] = field(default_factory=list)
    """The stores that are left out, each with why."""
    unreadable: list[str] = field(default_factory=list)
    """Why a part is left out."""
    unexplained: Exception | None = None
    """An error that only damage would explain."""

    @property
    def intact(self) -> bool:
        return self.verification.ok and not (self.unreadable or self.out_of_reach)

    @property
    def ok(self) -> bool:
        return self.intact and self.coverage is not None and self.coverage["ok"]


@contextmanager
def _despite_damage(facts: Facts, part: str) -> Iterator[None]:
    """A damaged store is when a report is needed most. An unreachable one allows no verdict at all."""
    try:
        yield
    except StoreUnavailable:
        raise
    except CustodyError as error:
        facts.unreadable.append(f"{part} could not be read. {error}")
    except DAMAGED_CONTENT as error:
        facts.unexplained = error
        facts.unreadable.append(f"{part} could not be read, since an entry is damaged.")


def gather(
    config: Config,
    store: Store,
    *,
    keys: ReaderKeys,
    checkpoints: Sequence[str] = (),
    required: Sequence[Attester] = (),
    selection: Selection | None = None,
    offline: bool = False,
    show_values: bool = False,
    progress: Callable[[int], None] = lambda count: None,
) -> Facts:
    streams = ", ".join(dict.fromkeys(source.nats.stream for source in config.by_source()))
    about = f"{streams}, store {config.store_name}" if config.whole is not config else streams
    if config.is_made_up:
        about = Path(store.describe()).name
    facts = Facts(about, time.time_ns(), show_values, Verification(), Markings(config), out_of_reach=store.out_of_reach)
    books: dict[str, Book] = {}
    judges: dict[str, Judge] = {}
    erasures = Counter[tuple[str, str]]()
    for member in store.members:
        with _despite_damage(facts, "Holds and receipts"), member.reader() as reader:
            book = Book(keys.digest_key)
            book.look_up(reader)  # `verify` is about to check the index.
            book.look_up_letters(reader, config)
            book.add_saved_copies(member)
            book.add_shared(member)
            books[member.config.store_name] = book
            erasures.update(_erasures(reader))
            facts.needs_review |= bool(book.unreviewed)
            if config.retention.rules:
                judges |= dict.fromkeys(reader.heads, Judge(member.config, reader, book))
    holds = (
        _hold(hold, facts.made_at_ns, show_values, names if config.stores else [])
        for hold, names in reversed(by_id(books))
    )
    facts.holds = sorted(holds, key=lambda hold: hold["state"] != "active")
    facts.erasures = sorted(((day, grounds, count) for (day, grounds), count in erasures.items()), reverse=True)

    with ExitStack() as stack:
        counts = None
        with _despite_damage(facts, "Coverage"):
            census = stack.enter_context(open_census(config, store, keys, offline=offline))
            counts = MessageCounts(config, census, judges)
        witness_checks = [WitnessCheck(member, required) for member in store.members]
        facts.verification = verify(store, progress=progress, checkpoints=checkpoints, counting=counts)
        for check in witness_checks:
            check.add_to(facts.verification)
        if counts:
            _finish_counting(facts, counts, progress)
    if selection:
        with _despite_damage(facts, "The timeline"), store.reader() as reader:
            facts.lineage = _lineage(config, Search(reader, keys), selection, show_values)
    if facts.unexplained and facts.verification.ok:
        raise facts.unexplained
    return facts


def _finish_counting(facts: Facts, counts: MessageCounts, progress: Callable[[int], None]) -> None:
    with _despite_damage(facts, "Coverage"):
        try:
            if counts.must_read_again or not facts.verification.ok:
                counts.read_again(progress)
        finally:  # The markings of what could be read still belong on the page.
            facts.history, facts.markings, facts.overdue = counts.history, counts.markings, counts.overdue
        facts.coverage = counts.census.result(show_values=facts.show_values)
        for loss in facts.coverage["losses"]:
            facts.history.reach(loss["after_ns"])
            facts.history.reach(loss["before_ns"])
        facts.coverage["producers"].sort(key=lambda each: not has_findings(each))


def _hold(hold: Hold, now_ns: int, show_values: bool, stores: list[str]) -> dict[str, Any]:
    hidden = [] if show_values else hold.scope.values()
    where = f", in {', '.join(stores)}" if stores else ""
    return {
        "id": hold.id,
        "state": hold.state(now_ns),
        "scope": without_values(hold.scope.describe(with_values=show_values), hidden) + where,
        "authority": without_values(hold.authority, hidden),
        "reason": without_values(hold.reason, hidden),
        "placed_at_ns": hold.placed_at_ns,
        "ends_at_ns": hold.released_at_ns or hold.expires_at_ns,
    }


def _erasures(reader: Reader) -> Counter[tuple[str, str]]:
    counts = Counter[tuple[str, str]]()
    for _, notice in reader.notices(receipts.KIND):
        grounds = "; ".join(notice.data["rules"])
        if request := notice.data.get("request"):
            grounds += f" of {request['authority']}: {request['reason']}"
        counts[moment(notice.stored_at_ns)[:10], grounds] += notice.data["count"]
    return counts


def _lineage(config: Config, search: Search, selection: Selection, show_values: bool) -> dict[str, Any]:
    found = list(islice(records_of(search.select(selection)), MAX_EVENTS + 1))
    search.require_complete()
    hidden = [] if show_values else selection.values()

    def shown(record: dict[str, Any]) -> dict[str, Any]:
        if record.get("dangling"):
            return {"status": "absent", "message_id": record["value"] if show_values else None}
        markings = [record["priority"] and f"priority {record['priority']}", *record["labels"]]
        return {key: record[key] for key in ("record", "status", "reason", "flags")} | {
            "at_ns": record["message_created_at_epoch_ns"],
            "subject": without_values(record["subject"], hidden),
            "message_id": record["message_id"] if show_values else None,
            "classification": record["classification"],
            "markings": [without_values(marking, hidden) for marking in markings if marking],
        }

    events = [shown(redacted(search.reader, *each)) for each in found[:MAX_EVENTS]]
    starts = (each for each in found[:MAX_EVENTS] if each[1].status != "duplicate")
    graph = lay_out(Tracer(config, search).trace(starts, depth=_DEPTH, limit=2 * MAX_EVENTS))
    return {
        "selection": without_values(selection.describe(with_values=show_values), hidden),
        "events": sorted(events, key=lambda event: event["at_ns"]),
        "has_more": len(found) > MAX_EVENTS,
        "graph": graph._replace(rows=[row._replace(node=shown(row.node)) for row in graph.rows]),
        "lacks_digest_key": is_stores_key(search.reader, search.keys.digest_key) is False,
    }
