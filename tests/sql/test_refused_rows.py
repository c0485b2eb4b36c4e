"""A row that the database refuses is quarantined alone."""

import json

import pytest

from nats_sinks.admission.admit import Admission
from nats_sinks.errors import StoreUnavailable
from nats_sinks.records.envelope import Delivery
from nats_sinks.store.plugins import open_store
from tests.support.oracle_relay import OracleRelay
from tests.support.site import message, numbered

RULES = {
    "check": "ALTER TABLE {T} ADD CONSTRAINT {T}_OURS CHECK (PRIORITY <> 'classified-value')",
    "unique": "CREATE UNIQUE INDEX {T}_OURS ON {T} (PRIORITY)",
}


def prioritized(priority):
    return message(b'{"secret":"body-value"}', {"Nats-Sinks-Priority": priority})


@pytest.mark.parametrize("rule", RULES)
def test_a_row_that_breaks_a_dbas_rule_is_quarantined_alone(sql_site, rule):
    sql_site.add_dlq()
    first = [prioritized("classified-value" if rule == "unique" else "low")]
    sql_site.drain(first)
    sql_site.sql(RULES[rule])
    refused = prioritized("classified-value")
    messages = [refused, *numbered(10), refused, prioritized("high"), *numbered(10, 10), refused]
    log = sql_site.drain(messages).stderr
    assert "21 stored, 3 quarantined" in log
    assert "-value" not in log
    rows = sql_site.sql("SELECT STREAM_SEQUENCE, REASON, DETAIL FROM {T} WHERE STATUS = 'quarantined' ORDER BY 1")
    assert [row[:2] for row in rows] == [(sequence, "store_refused") for sequence in (2, 13, 25)]
    assert "-value" not in str(rows)
    assert [json.loads(each.body)["reason"] for each in sql_site.stream_messages("REJECTS")] == ["store_refused"] * 3
    sql_site.assert_holds(first + messages)
    assert sql_site.json("query-lineage", "--field", "subject", "--value", "events.test")["record_count"] == 25


def test_of_two_rows_that_clash_in_one_batch_the_first_is_stored(sql_site):
    sql_site.drain()
    sql_site.sql(RULES["unique"])
    sql_site.drain([prioritized("high"), prioritized("high")])
    assert [each["status"] for each in sql_site.records()] == ["stored", "quarantined"]


def test_a_rule_that_refuses_the_quarantine_record_too_holds_the_message(sql_site):
    sql_site.drain()
    sql_site.sql("ALTER TABLE {T} ADD CONSTRAINT {T}_OURS CHECK (STREAM_SEQUENCE <> 1)")
    daemon = sql_site.start()
    sql_site.publish(numbered(1))
    daemon.wait_for_log("Holding messages")
    assert sql_site.consumer()["num_ack_pending"] == 1
    sql_site.sql("ALTER TABLE {T} DROP CONSTRAINT {T}_OURS")
    sql_site.wait_until_acked()
    assert sql_site.wire("--status", "stored") == numbered(1)


def test_each_code_that_one_rows_values_cause_on_oracle_quarantines_it_and_others_hold(oracle_site):
    def write(sequence):
        delivery = Delivery(*prioritized("classified-value"), "EVENTS", sequence, sequence, "custody", 1, 1)
        return store.write_batch([admit(delivery)])[0]

    oracle_site.database.require_private()
    admit = Admission(oracle_site.config).admit
    with OracleRelay(oracle_site.database.port) as relay:
        oracle_site.configure(sink=oracle_site.database.login(relay.port))
        with open_store(oracle_site.config) as store:
            store.start()
            store.stop()
            oracle_site.sql(RULES["check"])
            for code in 40462, 40456, 40470, 40478, 40875, 1858, 1861, 2291, 28115:
                relay.error_codes = {2290: code}
                outcome = write(code)
                assert (outcome.reason, outcome.detail) == (
                    "store_refused",
                    f"the database refused the row: ORA-{code:05d}",
                )
            relay.error_codes = {2290: 1653}
            with pytest.raises(StoreUnavailable, match="ORA-01653"):
                write(1)


def test_a_row_that_a_foreign_key_refuses_is_quarantined(postgres_site):
    postgres_site.drain()
    postgres_site.sql("CREATE TABLE {T}_KNOWN (NAME text PRIMARY KEY)")
    postgres_site.sql("ALTER TABLE {T} ADD FOREIGN KEY (PRIORITY) REFERENCES {T}_KNOWN")
    assert "2 stored, 1 quarantined" in postgres_site.drain([prioritized("odd"), *numbered(2)]).stderr
