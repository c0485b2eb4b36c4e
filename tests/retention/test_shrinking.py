"""Erasing many records frees their space, and costs no evidence."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nats_sinks.common import ranges
from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.ledger.note import Signer
from nats_sinks.ledger.tree import Tree, leaf_hashes
from nats_sinks.records.record import Ref
from nats_sinks.store import receipts, runs
from nats_sinks.store.checks import check_batch, hash_lines
from nats_sinks.store.plugins import open_store
from nats_sinks_file import eraser
from nats_sinks_file.shrinker import shrunk
from tests.admission.helpers import deliver_again
from tests.audit.offline import EPOCH_NS
from tests.evidence.helpers import admitted, ask, invoke, run, write
from tests.identity.helpers import drain
from tests.replicas.conftest import place  # noqa: F401
from tests.replicas.helpers import copy
from tests.retention.helpers import all_bytes, apply, doomed, expire, exported, hold, release, surviving
from tests.support.site import message

SIGNER = Signer("nats-custody", bytes(32))


def kept(name):
    return message(subject="events.kept", id=name)


def all_checkpoints(site):
    with open_store(site.config) as store:
        [log] = store.storage.logs()
        notes = [decode_commit(batch.commit).checkpoint for batch in store.storage.batches(log)]
    (path := site.directory / "all.checkpoint").write_text("\n".join(notes))
    return path, len(notes)


def statuses_on_writing(site, messages, start, epoch_ns=EPOCH_NS):
    with open_store(site.config) as store:
        store.start()
        outcomes = store.write_batch(admitted(site.config, messages, start, epoch_ns))
    return [outcomes[n].status if n in outcomes else "stored" for n in range(len(messages))]


@pytest.mark.parametrize(("compression", "batch"), [("none", 77), ("zstd", 500)])
def test_old_checkpoints_proofs_and_redeliveries_survive_shrinking(site, compression, batch):
    site.configure(sink={"compression": compression, "segment_bytes": 400_000})
    write(site.config, [kept("first"), *doomed(700), kept("middle"), *doomed(900, 700), kept("last")], batch=batch)
    if compression == "zstd":
        run(site, "archive")
    checkpoints, count = all_checkpoints(site)
    name = f"{ask(site, 'verify')['logs'][0]['log']}:{exported(site)[300]['log_index']}"
    expire(site)

    assert apply(site)["erased"] == 1600
    assert b"doomed" not in all_bytes(site)
    result = ask(site, "verify", "--checkpoint", checkpoints)
    assert (result["checkpoints_matched"], result["records"], result["erased"]) == (count, 1603, 1600)
    assert [each["stream_sequence"] for each in exported(site)] == list(range(1, 1604))
    assert surviving(site) == [1, 702, 1603]
    ids = "--message-id", "first", "--message-id", "middle", "--message-id", "last"
    run(site, "prove", *ids, "--record", name, "--checkpoint", checkpoints, "-o", proof := site.directory / "proof")
    proved = json.loads(invoke("verify-proof", proof, "--key", site.state / "signing.pub", "--format", "json").stdout)
    assert [each.get("message_id") or each["kind"] for each in proved["entries"]] == [*ids[1::2], "erasure"]
    assert len(proved["growth"]) == count

    run(site, "recover")
    assert statuses_on_writing(site, doomed(3, 399), 401) == ["erased"] * 3
    # The same sequences of a stream that was made again, a moment later.
    assert statuses_on_writing(site, doomed(3, 399), 401, EPOCH_NS + 2000) == ["stored"] * 3


def test_an_expired_segment_leaves_under_a_hundredth(site):
    site.configure(sink={"compression": "zstd"})
    noise = random.Random(1)
    bodies = [b'"%b"' % noise.randbytes(100).hex().encode() for _ in range(20_000)]
    write(site.config, [message(body, subject="events.old.a") for body in bodies], batch=4096)
    run(site, "archive")
    before = sum(path.stat().st_size for path in site.store.glob("*.jsonl*"))
    expire(site)
    apply(site)
    assert sum(path.stat().st_size for path in site.store.glob("*.jsonl*")) < before / 100


def test_records_that_expire_by_turns_shrink_in_the_end(site):
    write(site.config, [message(subject=f"events.old.{n % 2}") for n in range(2000)], batch=300)
    checkpoints, count = all_checkpoints(site)
    before = sum(path.stat().st_size for path in site.segments())
    for turn in range(2):
        expire(site, f"events.old.{turn}")
        assert apply(site)["erased"] == 1000
    assert sum(path.stat().st_size for path in site.segments()) < before / 20
    assert ask(site, "verify", "--checkpoint", checkpoints)["checkpoints_matched"] == count


def test_a_hold_after_a_crash_spares_its_record_and_a_run_cannot_hide_one(site, monkeypatch):
    write(site.config, doomed(1100), batch=200)
    expire(site)
    with monkeypatch.context() as patch:
        patch.setattr(eraser, "erase", lambda *_: open("/"))  # noqa: SIM115, PTH123
        run(site, "retention apply", "--yes", code=1)
    held = hold(site, "--where", "message_id=doomed-500")
    apply(site)
    assert surviving(site) == [501]

    [segment] = site.segments()
    whole = segment.read_bytes()
    for old, new in [
        (b'"sequences":[1,', b'"sequences":[2,'),
        (b'"hashes":["', b'"note":"x","hashes":["'),
        (b'"sizes":[', b'"sizes":[1,'),
        (b'"stream":"EVENTS","earliest_ns":', b'"stream":"EVENTZ","earliest_ns":'),
    ]:
        at = whole.index(runs.PREFIX)
        segment.write_bytes(whole[:at] + whole[at:].replace(old, new, 1))
        assert segment.read_bytes() != whole
        run(site, "verify", code=1)
        run(site, "export", code=1)
    segment.write_bytes(whole)
    release(site, held)
    assert apply(site)["erased"] == 1


def test_replicas_follow_a_shrinking_store(site, place):  # noqa: F811
    messages = [*doomed(1200), kept("last")]
    write(site.config, messages[:500], batch=100)
    early_file, early_table = place("file", site), place("postgres", site)
    copy(site, early_file), copy(site, early_table)
    write(site.config, messages[500:], start=501, batch=100)
    checkpoints, count = all_checkpoints(site)
    expire(site)
    apply(site)

    back = place("file", site)
    for source, target in (site, early_file), (site, early_table), (early_table, back):
        copy(source, target)
        assert ask(target, "verify", "--checkpoint", checkpoints)["checkpoints_matched"] == count
        assert run(target, "export").stdout == run(site, "export").stdout
        assert b"doomed" not in all_bytes(target)
    for replica in early_file, back:
        assert sum(path.stat().st_size for path in replica.segments()) < 30_000
    run(early_table, "recover", "--moved")
    assert statuses_on_writing(early_table, doomed(2, 99), 100) == ["erased"] * 2
    assert statuses_on_writing(early_table, doomed(2, 99), 100, EPOCH_NS + 2000) == ["stored"] * 2


def test_the_daemon_knows_its_stream_and_its_redeliveries_by_a_run(site):
    drain(site, doomed(1500))
    expire(site)
    apply(site)
    site.api("STREAM.PURGE.EVENTS", {"seq": 600})
    deliver_again(site)
    drain(site, [kept("new")])
    assert surviving(site) == [1501]
    assert len(exported(site)) == 1501
    assert ask(site, "coverage")["losses"] == []


@given(st.sets(st.integers(0, 300)))
def test_steps_give_the_numbers_back(numbers):
    assert list(ranges.from_steps(ranges.to_steps(numbers))) == sorted(numbers)


@settings(max_examples=40)
@given(st.randoms(use_true_random=False), st.integers(1, 90), st.sampled_from([0, 0.01, 0.2]))
def test_any_shrunk_log_has_every_root_that_it_had(chance, batch_size, share_kept):
    lines = [b'{"kept":%d}' % n for n in range(300)]
    leaves = leaf_hashes(lines)
    items = [
        receipts.Item(n, leaves[n], chance.choice("AB") if share_kept else "A", n + 7, n * 10**9, False)
        for n in range(300)
        if chance.random() >= share_kept
    ]
    for item in receipts.items_in(receipts.grouped(items, [100])):
        lines[item.log_index] = encode(item._replace(leaf_hash=leaves[item.log_index]).tombstone(Ref("log", 1)))
    written, tree, roots = [], Tree(), {}
    for start in range(0, 300, batch_size):
        tree = tree.extended(some := leaves[start : start + batch_size])
        written += [*lines[start : start + batch_size], encode(Commit.sign("log", tree, some, SIGNER))]
        roots[tree.size] = tree.root()

    tree, batch, read = Tree(), [], []
    for line in shrunk(line + b"\n" for line in written):
        if commit := decode_commit(line[:-1]):
            assert check_batch(tree, batch, commit).hashed.has_hints(commit.hints)
            tree, batch, read = commit.tree(), [], read + batch
        else:
            batch += runs.unpack(line[:-1]) if line.startswith(runs.PREFIX) else [line[:-1]]
    hashed = hash_lines(read)
    assert {size: Tree().extended(hashed.leaves[:size]).root() for size in roots} == roots
    assert [receipts.Item.of(each) for each, _ in hashed.tombstones] == [
        receipts.Item.of(each) for each, _ in hash_lines(lines).tombstones
    ]
    assert share_kept or len(hashed.shrunk) == 300
