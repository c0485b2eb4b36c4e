"""Whether erased records could have been part of an answer."""

from nats_sinks.audit.selection import Selection
from nats_sinks.records.record import Notice
from nats_sinks.store import receipts
from nats_sinks.store.reader import Reader


def any_erased_within(reader: Reader, selection: Selection) -> bool:
    """Say whether a receipt names a record of the selection's window, by JetStream's time: no other is kept."""
    since_ns, until_ns = selection.since_ns, selection.until_ns
    return any(
        (since_ns is None or since_ns <= latest_ns) and (until_ns is None or earliest_ns < until_ns)
        for _, receipt in reader.notices(receipts.KIND)
        for earliest_ns, latest_ns in _times_in(receipt)
    )


def _times_in(receipt: Notice) -> list[tuple[int, int]]:
    if groups := receipt.data.get("groups"):
        return [(group["earliest_ns"], group["latest_ns"]) for group in groups]
    return [(item.jetstream_at_ns, item.jetstream_at_ns) for item in receipts.items_of(receipt, receipt.data["log"])]
