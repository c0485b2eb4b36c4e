"""Several daemons with one config share a database."""

import random

from msgspec.structs import replace

from nats_sinks.admission.admit import Admission
from nats_sinks.records.envelope import Delivery
from nats_sinks.store.plugins import open_store
from tests.support.site import message, numbered, wait_for


def start_together(site, count):
    workers = [site.start(wait=False) for _ in range(count)]
    for worker in workers:
        worker.wait_for_log("Connected to", 60)
    return workers


def test_three_workers_killed_at_random_store_each_message_once(sql_site):
    sql_site.configure(delivery={"batch_size": 5}, consumer_management={"ack_wait_seconds": 1})
    workers, chance, messages = start_together(sql_site, 3), random.Random(3), []
    for _ in range(4):
        messages += (more := numbered(200, len(messages)))
        sql_site.publish(more)
        left = chance.randrange(50, 190)
        wait_for(lambda left=left: sql_site.consumer()["num_pending"] < left, 60)
        victim = workers.pop(chance.randrange(3))
        assert victim.poll() is None, victim.log
        victim.kill()
        workers.append(sql_site.start())
    sql_site.wait_until_acked(60)
    for worker in workers:
        worker.stop()
    sql_site.assert_holds(messages)
    assert sql_site.sql("SELECT COUNT(DISTINCT LOG_ID) FROM {T} WHERE STREAM_SEQUENCE > 0")[0][0] > 1
    assert sql_site.notices("gap") == []
    assert len(list(sql_site.state.glob("trusted/*"))) == 1


def test_restarts_reuse_free_logs(sql_site):
    for turn in range(2):
        workers = start_together(sql_site, 2)
        sql_site.publish(numbered(10, 10 * turn))
        sql_site.wait_until_acked()
        for worker in workers:
            worker.stop()
    assert sql_site.sql("SELECT COUNT(*) FROM {T}_LOGS WHERE LOG_ID LIKE '0%'") == [(2,)]
    sql_site.assert_holds(numbered(20))


def test_two_workers_given_one_delivery_or_one_identity_store_it_once(sql_site):
    admit = Admission(sql_site.config).admit

    def record(sequence, content="same"):
        plain = admit(Delivery(*message(content.encode()), "EVENTS", sequence, sequence, "custody", sequence, sequence))
        return replace(plain, identities=("identity",), content=content)

    with open_store(sql_site.config) as first, open_store(sql_site.config) as second:
        first.start()
        second.start()
        assert not first.write_batch([record(1)])
        outcomes = second.write_batch([record(1), record(2), record(3, "other")])
    verdicts = [(outcomes[n].status, outcomes[n].reason, outcomes[n].redelivered) for n in range(3)]
    assert verdicts == [("stored", None, True), ("duplicate", None, False), ("quarantined", "collision", False)]
    assert sql_site.json("verify")["records"] == 3
