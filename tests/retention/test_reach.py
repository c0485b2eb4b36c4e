"""What erasure takes, and what it leaves."""

import os
import time
from zlib import crc32

from nats_sinks.audit.verify import verify
from nats_sinks.common.strictjson import encode
from nats_sinks.records.record import Artifact, Ref
from nats_sinks.store.artifact_files import ArtifactFiles
from nats_sinks.store.plugins import open_store
from tests.admission.helpers import deliver_again
from tests.audit.offline import EPOCH_NS, OPENING, tracked
from tests.evidence.helpers import WITHOUT_ORACLE, admitted, ask, invoke, run, save, write
from tests.retention.helpers import (
    all_bytes,
    apply,
    artifact_path,
    doomed,
    expire,
    exported,
    hold,
    keep_artifacts,
    manifest,
    release,
    surviving,
)
from tests.support.site import message

STRICT = {"rules": [{"subject": ">", "require_priority": True}]}


def test_nothing_of_an_erased_record_is_left_and_all_evidence_still_holds(any_site):
    site, bundle = any_site, any_site.directory / "bundle"
    expire(site)
    site.configure(sink={"idempotency": {"strategy": "message_id"}})
    rejected = message(b"doomed", subject="events.old.doomed", metadata="{doomed")
    write(site.config, [*doomed(2), *tracked(2), *doomed(1), rejected, *doomed(1, 2)])
    gone = [each for each in exported(site) if "old" in each["subject"]]
    assert {each["status"] for each in gone} == {"stored", "duplicate", "quarantined"}
    traces = ["doomed", *(each[name] for each in gone for name in ("salt", "payload_sha256"))]
    traces += [gone[0]["content"], *gone[0]["identities"]]
    kept, key, before = save(site, "kept", "checkpoint"), save(site, "key", "keys show"), all_bytes(site)
    assert all(trace.encode() in before for trace in traces)
    assert apply(site)["erased"] == 5
    after = all_bytes(site)
    assert [trace for trace in traces if trace.encode() in after] == []
    result = ask(site, "verify", "--checkpoint", kept)
    assert (result["records"], result["erased"], surviving(site)) == (7, 5, [3, 4])
    run(site, "prove", "--message-id", "m-1", "--record", f"{result['logs'][0]['log']}:{OPENING}", "-o", bundle)
    assert "erased" in invoke("verify-proof", bundle, "--key", key).stdout
    assert apply(site)["erased"] == 0
    assert len(site.notices("erasure")) == 1


def test_the_file_index_keeps_no_hash_of_an_erased_value(offline):
    def indexed(value):
        posting = (crc32(value) & 0xFFFFFF00).to_bytes(4, "little")
        return posting in next(offline.store.glob("*.sqlite")).read_bytes()

    expire(offline)
    write(offline.config, doomed(2) + tracked(2))
    assert indexed(b"doomed-1")
    apply(offline)
    assert (indexed(b"doomed-1"), indexed(b"m-1")) == (False, True)


def test_set_aside_tails_lose_copies_of_erased_records_and_no_others(offline):
    expire(offline)
    write(offline.config, tracked(1))
    quoting = message(b'{"quote":1,"stream":"EVENTS","stream_sequence":2,"end":1}')
    [of_another_stream] = admitted(offline.config, [message(b"namesake")], 2, EPOCH_NS // 2)
    lines = list(map(encode, [of_another_stream, *admitted(offline.config, [*doomed(1), quoting, *doomed(1, 1)], 2)]))
    with offline.segments()[-1].open("ab") as segment:
        segment.write(b"\n".join(lines)[:-20])
    write(offline.config, [*doomed(1), quoting, *doomed(1, 1)], 2)
    [tail] = offline.store.glob("set-aside/*")
    assert b"doomed-1" in tail.read_bytes()
    apply(offline)
    assert tail.read_bytes().splitlines() == [lines[0], lines[2]]


@WITHOUT_ORACLE
def test_a_replay_and_its_source_are_held_and_erased_together(any_site):
    site = any_site
    expire(site)
    site.configure(pre_sink_policy=STRICT, message_metadata={"classification": {"default": "secret"}})
    write(site.config, doomed(2))
    site.configure(pre_sink_policy=None, message_metadata=None)
    assert ask(site, "quarantine replay")["stored"] == 2
    of_the_sources = hold(site, "--classification", "secret")
    assert apply(site)["held"] == 2
    release(site, of_the_sources)
    assert apply(site)["erased"] == 2
    assert b"doomed" not in all_bytes(site)
    assert [each["status"] for each in exported(site)] == ["erased"] * 2


@WITHOUT_ORACLE
def test_a_replay_that_was_read_before_an_erasure_brings_nothing_back(any_site):
    site = any_site
    expire(site)
    [replay] = admitted(site.config, doomed(1))
    site.configure(pre_sink_policy=STRICT)
    write(site.config, doomed(1))
    apply(site)
    with open_store(site.config) as store, store.log.maintenance():
        replay.replay_of = Ref(store.storage.logs()[0], 0)
        store.write_batch([replay])
    assert b"doomed" not in all_bytes(site)


def test_a_redelivery_brings_nothing_back_and_sends_no_letter(any_site):
    site = any_site
    expire(site)
    site.drain([*doomed(2), message(b"doomed", subject="events.old.x", metadata="{"), *tracked(1)])
    apply(site)
    site.add_dlq()
    deliver_again(site)
    assert b"doomed" not in all_bytes(site)
    assert (site.stream_messages("REJECTS"), ask(site, "verify")["records"]) == ([], 4)


@WITHOUT_ORACLE
def test_an_artifact_goes_with_the_last_record_that_names_it(any_site):
    site = any_site
    expire(site)
    keep_artifacts(site)
    write(site.config, [manifest(site, b"doomed"), manifest(site, b"shared"), manifest(site, b"shared", "events.new")])
    assert apply(site)["artifacts_removed"] == 1
    left = all_bytes(site)
    assert b"doomed" not in left and artifact_path(site, b"doomed").name.encode() not in left
    assert ask(site, "verify")["artifacts"] == 1
    expire(site, ">")
    assert apply(site)["artifacts_removed"] == 1
    assert not artifact_path(site, b"shared").exists()


def test_an_artifact_that_a_new_manifest_has_claimed_waits_and_apply_says_so(offline):
    expire(offline)
    keep_artifacts(offline)
    write(offline.config, [manifest(offline, b"doomed")])
    path = artifact_path(offline, b"doomed")
    time.sleep(0.05)  # File times are coarser than the clock.
    assert ArtifactFiles(offline.directory / "artifacts").claim(Artifact("x", path.name, None))
    assert (apply(offline)["artifacts_waiting"], path.exists()) == (1, True)
    os.utime(path, (0, 0))
    assert (apply(offline)["artifacts_removed"], path.exists()) == (1, False)


def test_records_with_artifacts_are_not_erased_under_a_config_without_them(offline):
    expire(offline)
    keep_artifacts(offline)
    write(offline.config, [manifest(offline, b"doomed")])
    del offline.settings["artifacts"]
    offline.configure()
    assert "Nothing was erased" in run(offline, "retention apply", "--yes", code=1).stderr


@WITHOUT_ORACLE
def test_verify_finds_no_fault_in_records_and_artifacts_that_are_erased_under_it(any_site):
    site = any_site
    expire(site)
    keep_artifacts(site)
    write(site.config, [*doomed(4), manifest(site, b"doomed"), *tracked(2)])
    pending = [lambda: apply(site)]
    with open_store(site.config) as store:
        result = verify(store, (), lambda _: pending and pending.pop()(), ArtifactFiles(site.directory / "artifacts"))
    assert (result.faults, surviving(site)) == ([], [6, 7])


def test_the_printed_retention_grants_suffice(postgres_site):
    site, database = postgres_site, postgres_site.database
    role = f"retention_{site.table.lower()}"
    expire(site)
    write(site.config, doomed(3))
    database.server.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{database.password}'")
    for line in run(site, "ddl", "--retention", role).stdout.splitlines():
        if line.endswith(f"TO {role};"):
            site.sql(line)
    with open_store(site.config) as daemon:
        daemon.start()  # So that retention needs a log of its own.
        site.configure(sink={"auto_create": False, **database.login(user=role)})
        release(site, hold(site, "--subject", ">"))
        assert apply(site)["erased"] == 3
    assert b"doomed" not in all_bytes(site)
