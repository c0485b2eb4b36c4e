"""The budget of the messages in flight, and the retry loop that they share."""

import asyncio

from nats_sinks.admission.admit import Admission
from nats_sinks.common.retry import Retrier
from nats_sinks.config.load import config_from
from nats_sinks.config.transport import DeliveryConfig
from nats_sinks.daemon.in_flight import InFlight, rejects_of
from nats_sinks.daemon.observer import Observer
from nats_sinks.records.batch import Batch
from nats_sinks.records.envelope import Delivery
from nats_sinks.store.contract import Outcome
from tests.support.admit import MINIMAL

ADMISSION = Admission(config_from(MINIMAL))
LARGE = 2**20


def delivery(sequence, size=1):
    return Delivery(b"a", b"", b"x" * size, "S", sequence, 1, "c", sequence, sequence, b"reply%d" % sequence)


def encoded(*deliveries):
    return Batch.of(ADMISSION.admit_all(deliveries), lambda records, lines: [None] * len(lines), deliveries)


def reject(sequence, size=1):
    return rejects_of(encoded(delivery(sequence, size)), [Outcome("quarantined")], [None])


def stored(table):
    batch = asyncio.run(table.next_batch())
    table.batch_done()
    return batch.sequences


def test_batches_keep_the_order_of_arrival_and_their_limits_and_give_their_room_back():
    table = InFlight(DeliveryConfig(batch_size=2, batch_bytes=10_000))
    groups = [table.receive([delivery(n, size)]) for n, size in enumerate([1, 1, 1, 20_000, 1], 1)]
    for group in reversed(groups):
        assert not table.has_room(dlq_is_down=False)
        table.admitted(group, encoded(*group.deliveries))
    assert [stored(table), stored(table)] == [[1, 2], [3]]
    assert not table.has_room(dlq_is_down=False), "few messages, but too many bytes"
    assert [stored(table), stored(table)] == [[4], [5]]
    assert table.has_room(dlq_is_down=False) and table.unsettled() == []


def test_busy_sources_share_one_budget():
    table = InFlight(DeliveryConfig(batch_size=3))
    assert table.has_room(dlq_is_down=False, busy_sources=64)
    table.receive([delivery(1), delivery(2)])
    assert [table.has_room(dlq_is_down=False, busy_sources=count) for count in (1, 2, 3)] == [True, True, False]


def test_a_message_is_listed_in_every_state():
    table = InFlight(DeliveryConfig(batch_size=1))
    table.hold_rejects(reject(1), dlq_is_down=False)
    table.admitted(table.receive([delivery(2), delivery(3)]), encoded(delivery(2), delivery(3)))
    asyncio.run(table.next_batch())
    table.hold_manifest(delivery(4))
    table.receive([delivery(5)])
    table.admitted(table.receive([delivery(6)]), encoded(delivery(6)))
    assert len(table) == 6
    assert sorted(table.unsettled()) == [2, 3, 4, 5, 6], "a reject is committed already"
    assert sorted(table.replies(received_before_ns=6)) == [b"reply%d" % n for n in range(1, 6)]


def test_outages_fill_only_their_own_shares_and_stop_no_pull():
    table = InFlight(DeliveryConfig())
    for sequence in range(20):
        table.hold_rejects(reject(sequence // 2, LARGE), dlq_is_down=True)
    assert table.replies() == [b"reply%d" % n for n in range(8)]
    assert len([n for n in range(100, 200) if table.hold_manifest(delivery(n, LARGE))]) == 32
    assert table.has_room(dlq_is_down=True)
    assert not table.has_room(dlq_is_down=False), "a DLQ that is only slow slows the pulls"
    table.rejects_done(encoded(delivery(0)))
    assert table.has_room(dlq_is_down=False)


def test_a_call_that_always_fails_keeps_no_other_from_its_retry():
    attempts = []

    async def hopeless():
        raise OSError

    async def works_the_third_time():
        attempts.append(None)
        if len(attempts) < 3:
            raise OSError
        return "done"

    async def main():
        retrier = Retrier("artifacts", Observer(), first_seconds=0.001, longest_seconds=0.002)
        other = asyncio.create_task(retrier(hopeless))
        await asyncio.sleep(0)
        assert await asyncio.wait_for(retrier(works_the_third_time), 30) == "done"
        assert not other.done()

    asyncio.run(main())
