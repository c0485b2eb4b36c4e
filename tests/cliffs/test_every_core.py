"""`verify` and `report` find in several processes what they find in one. Here a piece has 10 entries."""

import os
import signal

import pytest

from nats_sinks.audit import verify
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.report.facts import gather
from nats_sinks.common import cores
from nats_sinks.store.plugins import open_store
from tests.audit.offline import tracked
from tests.coverage.events import reading
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run, write
from tests.retention.helpers import apply, doomed, expire, hold
from tests.support.site import message

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


@pytest.fixture
def forks(monkeypatch, count):
    monkeypatch.setattr(verify, "_PIECE_ENTRIES", 10)
    monkeypatch.setattr(cores, "forkable_cores", lambda: 3)
    return count(os, "fork")


def in_one_piece(call, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verify, "_PIECE_ENTRIES", 10**9)
        return call(*arguments, **options)


def small_segments(site):
    if site.config.sink.type == "file":
        site.configure(sink={"segment_bytes": 1})


def facts_of(site):
    with open_store(site.config) as store:
        read = []
        facts = gather(site.config, store, keys=ReaderKeys(site.config), offline=True, progress=read.append)
    return facts.verification, facts.history.in_order(), facts.overdue, facts.coverage, facts.unreadable, sum(read)


@WITHOUT_ORACLE
def test_the_answers_are_those_of_one_process_and_the_report_reads_once(any_site, forks):
    site = any_site
    small_segments(site)
    site.configure(mission_metadata={"max_bytes": 2})
    write(site.config, tracked(4), batch=6)
    site.configure(mission_metadata=None)
    readings = [reading(minute) for minute in (1, 2, 9, 3, 20)]
    write(site.config, [*doomed(20), *readings[:3], *tracked(25, 5), *readings[3:], message(metadata="{")], 5, 6)
    ask(site, "quarantine replay")
    hold(site, "--where", "track_id=doomed-3")
    expire(site)
    assert apply(site)["erased"] == 19
    expire(site, "events.test")
    assert forks.during(ask, site, "verify") == 2
    assert forks.result == in_one_piece(ask, site, "verify")
    assert forks.during(facts_of, site) == 2
    assert forks.result == in_one_piece(facts_of, site)
    result, _, overdue, coverage, _, read = forks.result
    assert (read, overdue) == (sum(each.entries for each in result.logs), 35)
    assert coverage == ask(site, "coverage", "--offline")
    assert (coverage["stored"], coverage["producers"][0]["late_arrivals"]) == (35, 1)
    site.edit(30, b'"n":7', b'"n":8')
    site.delete(45)
    assert len((damaged := ask(site, "verify", code=1))["faults"]) >= 2
    assert damaged["faults"][:2] == in_one_piece(ask, site, "verify", code=1)["faults"][:2]
    assert facts_of(site)[4]


def test_no_line_hides_at_a_seam(offline, forks):
    small_segments(offline)
    offline.fill(*[10] * 4)
    segments = {path: path.read_bytes() for path in offline.segments() if path.stat().st_size}
    for path, whole in segments.items():
        line = whole.partition(b"\n")[0] + b"\n"
        for forged in whole + line, line + whole, whole + whole, b"", None:
            path.unlink() if forged is None else path.write_bytes(forged)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(verify, "_WRITER_GRACE_SECONDS", 0)
                assert not offline.verified().ok
            path.write_bytes(whole)
    assert forks.during(offline.verified) == 2 and forks.result.ok


def test_a_small_store_starts_no_process(offline, count):
    small_segments(offline)
    offline.fill(*[10] * 4)
    assert count(os, "fork").during(run, offline, "verify") == 0


@pytest.mark.parametrize("fault", ["killed", "raises", "cannot start"])
def test_the_jobs_of_a_process_that_fails_are_done_all_the_same(fault, monkeypatch):
    parent, steps = os.getpid(), []

    def work(job, progress):
        progress(job)
        if job == 4 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL) if fault == "killed" else 1 / 0
        return -job

    def refuse():
        raise BlockingIOError

    if fault == "cannot start":
        monkeypatch.setattr(os, "fork", refuse)
    assert list(cores.spread(work, range(9), 3, steps.append)) == [-job for job in range(9)]
    assert steps == list(range(9))
