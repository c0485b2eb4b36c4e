import json
import shutil
from collections import Counter

from nats_sinks.audit.lineage import query_lineage
from nats_sinks_file.index import BLOCK
from nats_sinks_file.segments import LogFiles
from tests.audit.offline import snapshot


def test_readers_work_on_a_copy_with_only_the_public_key_and_leave_it_untouched(offline):
    offline.fill(3, 3)
    copy = shutil.copytree(offline.store, offline.directory / "copy", ignore=shutil.ignore_patterns("*.lock"))
    offline.configure(sink={"directory": str(copy)}, ledger={"state_directory": str(offline.directory / "none")})

    def everything():
        return snapshot(copy), [path.stat().st_mtime_ns for path in (copy, *copy.iterdir())]

    before = everything()
    assert "Pass --key" in offline.cli("verify", code=2).stderr
    assert "no earlier checkpoint" in offline.cli("verify", "--key", offline.state / "signing.pub").stdout
    assert len(offline.records()) == 6
    assert offline.json("query-lineage", "--field", "track_id", "--value", "T-1")["record_count"] == 2
    assert everything() == before
    assert not (offline.directory / "none").exists()


def test_a_copy_may_be_behind_the_state_directory_but_may_not_differ_from_it(offline):
    offline.fill(3)
    copy = shutil.copytree(offline.store, offline.directory / "copy")
    state_copy = shutil.copytree(offline.state, offline.directory / "state-copy")
    offline.fill(3)
    offline.configure(sink={"directory": str(copy)})
    assert "--copy" in offline.cli("verify", code=1).stdout
    assert "This is a copy" in offline.cli("verify", "--copy").stdout
    offline.configure(ledger={"state_directory": str(state_copy)})
    offline.cli("recover", "--moved")
    offline.fill(3)
    offline.configure(ledger={"state_directory": str(offline.state)})
    assert "not the ones that were signed" in offline.cli("verify", "--copy", code=1).stdout


def test_a_query_reads_only_the_blocks_that_the_index_names(offline, monkeypatch):
    offline.fill(*[500] * 6)
    read, lines = [], LogFiles.lines
    monkeypatch.setattr(LogFiles, "lines", lambda *call: (read.append(line) or line for line in lines(*call)))
    with offline.open() as store:
        assert query_lineage(store, "message_id", "m-1500")["record_count"] == 1
        assert query_lineage(store, "message_id", "absent")["record_count"] == 0
    # Each query also reads the first block, where the log names its store.
    assert Counter(json.loads(line)["log_index"] // BLOCK for line in read) == {0: 2 * BLOCK, 1500 // BLOCK: BLOCK}
