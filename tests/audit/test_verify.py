import threading
from concurrent.futures import ThreadPoolExecutor

from nats_sinks.audit.lineage import query_lineage
from nats_sinks.audit.verify import verify
from nats_sinks.ledger.note import Signer
from nats_sinks.store.plugins import open_store
from tests.audit.offline import OPENING, all_rows
from tests.support.site import numbered, wait_for


def test_given_keys_are_the_only_ones_trusted(offline):
    offline.fill(3, 3)
    result = offline.json("verify", "--key", offline.state / "signing.pub")
    assert (result["ok"], result["records"]) == (True, 6)
    (fault,) = offline.json("verify", "--key", Signer.generate().verifier, code=1)["faults"]
    assert (fault["first"], fault["last"], "not a trusted key" in fault["what"]) == (0, OPENING + 5, True)


def test_a_store_without_a_log_is_a_failure_rather_than_an_empty_answer(offline):
    output = offline.directory / "out.jsonl"
    assert "holds no log" in offline.cli("verify", code=1).stdout
    assert "holds no log" in offline.cli("export", "--output", output, code=1).stderr
    assert "holds no log" in offline.cli("query-lineage", "--field", "subject", "--value", "a", code=1).stderr
    assert not output.exists()


def test_readers_see_a_whole_prefix_while_the_daemon_writes(site):
    site.start()
    done, sizes = threading.Event(), set()

    def load():
        while not done.wait(0.02):
            site.publish(numbered(30))

    with ThreadPoolExecutor() as pool, open_store(site.config) as store:
        loading = pool.submit(load)
        try:
            wait_for(lambda: any(map(store.storage.head, store.storage.logs())))
            while len(sizes) < 8 and not loading.done():
                assert verify(store).faults == []
                exported = [record.stream_sequence for _, _, record in all_rows(store)]
                assert exported == list(range(1, len(exported) + 1))
                page = query_lineage(store, "subject", "events.test", limit=1000)["records"]
                assert [each["stream_sequence"] for each in page][: len(exported)] == exported[:1000]
                sizes.add(len(exported))
        finally:
            done.set()
        loading.result()
