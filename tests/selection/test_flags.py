"""The same flags pick the same records in every command, with an index or without."""

import json
import re

import click
import pytest

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.search import Search
from nats_sinks.cli.main import main
from nats_sinks.store.plugins import open_store
from tests.admission.helpers import add_order_profile, add_profile, key, order
from tests.audit.offline import OfflineSite
from tests.evidence.helpers import WITHOUT_ORACLE, admitted, ask, run
from tests.retention.helpers import surviving
from tests.selection.helpers import WHY, erase, exported, found, sequences, store
from tests.support.site import message


def reading(n):
    """Message n was created on n January 2020, and reached JetStream at 22:13:20 plus n seconds."""
    headers = {
        "Nats-Sinks-Classification": f"class{n}",
        "Nats-Sinks-Priority": f"priority{n}",
        "Nats-Sinks-Labels": f"common;label{n}",
        "X-Unit": f"unit{n}",
        "ce-time": f"2020-01-0{n}T00:00:00Z",
    }
    metadata = {"tenant": f"t{n % 2}", "region": f"r{n}", "source": {"source_system": f"s{n}", "depth": n}}
    body = json.dumps({"items": [{"id": f"i{n}"}], "isFirst": n == 1}).encode()
    return message(body, headers, f"events.n{n}", id=f"id-{n}", metadata=metadata)


SELECTIONS = {
    "--field tenant --value t1": [1, 3],
    "--field region --value r1 --value r4": [1, 4],
    "--where source_system=s2 --where source_system=s3": [2, 3],
    "--where tenant=t1 --where region=r3 --where region=r4": [3],
    "--where message_id=id-2": [2],
    "--where metadata.source.depth=4": [4],
    "--where body.items.*.id=i3": [3],
    "--where body.isFirst=true": [1],
    "--where header.x-UNIT=unit2": [2],
    "--where classification=class1": [1],
    "--where priority=priority2": [2],
    "--where label=label3": [3],
    "--where status=quarantined --subject events.n1 --subject *.n4": [1, 4],
    "--since 2020-01-02 --until 2020-01-04": [2, 3],
    "--time jetstream --since 2023-11-14T22:13:24Z": [4],
    "--time stored --since 1h --where tenant=t0": [2, 4],
}


def fill_quarantine(site):
    site.configure(pre_sink_policy={"rules": [{"required_labels": ["absent"]}]})
    store(site, [reading(n) for n in (1, 2, 3, 4)])
    site.configure(pre_sink_policy=None)


@pytest.fixture
def offline(tmp_path):
    with OfflineSite(tmp_path) as site:
        yield site


@pytest.mark.parametrize(("text", "meant"), SELECTIONS.items(), ids=list(SELECTIONS))
def test_every_command_picks_the_same_records(offline, text, meant):
    site, flags = offline, text.split()
    fill_quarantine(site)
    assert found(site, *flags) == exported(site, *flags) == exported(site, *flags, "--scan") == meant
    assert sequences(ask(site, "quarantine list", *flags)["records"]) == meant
    assert ask(site, "quarantine replay", "--dry-run", *flags)["stored"] == len(meant)
    proof = run(site, "prove", *flags).stdout
    assert [n for n in (1, 2, 3, 4) if f"events.n{n}" in proof] == meant
    run(site, "report", "--offline", "--show-values", "-o", report := site.directory / "report.html", *flags)
    assert sorted({int(n) for n in re.findall(r"\bid-(\d)\b", report.read_text())}) == meant
    placed = ask(site, "hold add", *flags, *WHY)
    assert placed["records"] == len(meant)
    run(site, "hold release", placed["id"], "--authority", "Court")
    erase(site, *flags)
    assert surviving(site) == [n for n in (1, 2, 3, 4) if n not in meant]


def test_a_database_picks_the_same_records(sql_site):
    fill_quarantine(sql_site)
    # The first five go through the index. The rest only read, which is slow on the Oracle rig and no different.
    texts = list(SELECTIONS)[: 5 if sql_site.database.type == "oracle" else None]
    assert [exported(sql_site, *text.split()) for text in texts] == [SELECTIONS[text] for text in texts]


@pytest.mark.parametrize(
    "name", ["query-lineage", "export", "prove", "report", "quarantine list", "quarantine replay", "hold add", "erase"]
)
def test_an_option_that_takes_one_value_is_refused_twice(offline, name):
    command = main
    for word in name.split():
        command = command.get_command(click.Context(command), word)
    options = [each for each in command.params if isinstance(each, click.Option)]
    single = [each.opts[-1] for each in options if not (each.multiple or each.is_flag)]
    assert {"--field", "--since", "--until", "--time"} <= set(single)
    for option in single:
        assert "takes one value" in run(offline, name, option, "a", option, "b", code=2).stderr


def entries_to_scan(site, field):
    with open_store(site.config) as opened, opened.reader() as reader:
        return sum(span.stop - span.start for span in Search(reader, ReaderKeys(site.config)).beyond_index(field))


@WITHOUT_ORACLE
def test_records_from_before_a_profile_are_found_and_recover_narrows_the_scan_to_them(any_site):
    site = any_site
    store(site, [message(), order("A"), message(), order("B"), message()])
    add_order_profile(site)
    store(site, [order("A", n=2)], 6)
    assert found(site, "--where", "order_id=A") == [2, 6]
    assert entries_to_scan(site, "order_id") > 5
    assert "Lookups now use the index" in run(site, "recover").stdout
    assert (entries_to_scan(site, "order_id"), found(site, "--where", "order_id=A")) == (2, [2, 6])
    assert "Lookups" not in run(site, "recover").stdout
    add_profile(site, "order", lineage={"order_id": "body.n"})
    assert (found(site, "--where", "order_id=A"), found(site, "--where", "order_id=2")) == ([], [6])


@WITHOUT_ORACLE
def test_a_daemon_with_old_profiles_and_a_replay_with_new_ones_leave_all_findable(any_site):
    site = any_site
    fill_quarantine(site)
    before, after = admitted(site.config, [order("A"), order("A", n=2)], 5)
    with open_store(site.config) as daemon:
        daemon.start()
        daemon.write_batch([before])
        daemon.stop()  # As when it yields its lock. It goes on under the profiles that it started with.
        add_order_profile(site)
        assert ask(site, "quarantine replay")["stored"] == 4
        daemon.start()
        daemon.write_batch([after])
    assert found(site, "--where", "order_id=A") == [5, 6]


def test_an_encrypted_value_is_found_by_its_digest_once_its_profile_is_gone(offline):
    add_order_profile(offline)
    add_profile(offline, "other", lineage={"order_id": "metadata.order"})
    offline.configure(encryption=key(1))
    store(offline, [order("SHIP-7"), order("SHIP-8")])
    (offline.directory / "profiles/order.json").unlink()
    assert found(offline, "--where", "order_id=SHIP-7") == [1]
    run(offline, "recover")
    assert found(offline, "--where", "order_id=SHIP-7") == [1]


def test_without_a_key_the_index_of_a_daemon_answers_and_a_body_path_is_partial(site):
    add_order_profile(site)
    site.configure(encryption=key(1))
    site.drain([order("A"), order("B")])
    site.configure(encryption=key(2))
    assert found(site, "--where", "order_id=A") == [1]
    assert found(site, "--where", "body.order=A", code=1) == []
    assert "2 encrypted records" in run(site, "export", "--where", "body.order=A", code=1).stderr


def test_an_export_of_several_logs_has_one_order_with_and_without_the_index(postgres_site):
    site = postgres_site
    records = admitted(site.config, [reading(1)] * 3)
    with open_store(site.config) as one, open_store(site.config) as other:
        one.start()
        other.start()
        for worker, record in zip([one, other, one], records, strict=True):
            worker.write_batch([record])
    assert exported(site, "--where", "tenant=t1") == exported(site, "--where", "tenant=t1", "--scan") == [1, 2, 3]


@WITHOUT_ORACLE
def test_coverage_names_a_producer_only_with_show_values(any_site):
    metadata = {"profile": "reading", "source": "meter-4711", "event_type": "heat", "value": 1, "unit": "Cel"}
    metadata |= {"timestamp": "2026-01-01T00:00:00Z", "expected_interval_seconds": 60}
    store(any_site, [message(metadata=metadata), message(metadata={"profile": "meter-4711"})])
    for style in "table", "json":
        flags = "--offline", "--format", style
        assert "meter-4711" not in run(any_site, "coverage", *flags).output
        assert run(any_site, "coverage", *flags, "--show-values").output.count("meter-4711") == 2
