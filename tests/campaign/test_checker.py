"""The checker finds each kind of damage in a real store, and blames the right party."""

import subprocess
import sys
from array import array
from pathlib import Path

import pytest

from campaign.checker import Evidence, check
from campaign.messages import Messages
from campaign.soak import growth
from campaign.stored import Segments
from campaign.witness import Witness
from nats_sinks.jetstream.publisher import Message

COUNT = 1000


@pytest.fixture
def evidence(site):
    sequences = site.publish(map(Message._make, map(Messages(1, "EVENTS").make, range(COUNT))))
    site.drain()
    return Evidence(1, "EVENTS", array("Q", sequences), bytearray([1] * COUNT), bytearray([1] * (COUNT + 1)), True)


def found(evidence, site):
    counts = check(evidence, Segments(site.store)).counts
    return {kind: count for kind, count in counts.items() if count and kind not in ("confirmed", "records")}


def test_the_checker_imports_nothing_of_the_product():
    program = "import sys, campaign.checker, campaign.full.checker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True).split()
    assert "campaign.stored" in modules
    assert not [name for name in modules if name.startswith("nats")]


def test_each_kind_of_damage_is_found(site, evidence):
    assert found(evidence, site) == {}
    [segment] = site.segments()
    whole = segment.read_bytes()
    line = next(line for line in whole.splitlines(keepends=True) if b'"v":1.10' in line)
    for kind, replacement in {
        "lost": b"",
        "doubled": line + line,
        "altered": line.replace(b'"v":1.10', b'"v":1.1'),
        "misjudged": line.replace(b'"status":"stored"', b'"status":"quarantined"'),
    }.items():
        segment.write_bytes(whole.replace(line, replacement))
        assert found(evidence, site) == {kind: 1}


def test_the_cluster_is_blamed_only_for_what_no_daemon_saw_or_acked(site, evidence):
    evidence.sequences.append(COUNT + 1)
    for delivered, acked, evidence.drained, kind in [
        (0, 0, True, "lost_by_cluster"),
        (1, 0, True, "lost"),
        (0, 1, True, "lost"),
        (0, 0, False, "unread"),
    ]:
        evidence.delivered[COUNT:], evidence.acked[COUNT + 1 :] = [delivered], [acked]
        assert found(evidence, site) == {kind: 1}


def test_the_witness_tells_an_ack_from_other_replies():
    acked = Witness().acked
    for sequence, word in enumerate([b"", b"+WPI", b"-NAK", b"+ACK"]):
        acked.scan(b"PUB $JS.ACK.S.c.1.%d.9.1700.0 %d\r\n%b\r\n" % (sequence, len(word), word))
    assert list(acked.flags) == [1, 0, 0, 1]


@pytest.mark.parametrize("measure", ["memory_mib", "descriptors", "threads", "tasks"])
def test_the_soak_notices_a_steady_leak(measure):
    flat = [{"memory_mib": 90, "descriptors": 20, "threads": 3, "tasks": 12}] * 30
    assert growth(flat) == []
    [problem] = growth([sample | {measure: sample[measure] + cycle} for cycle, sample in enumerate(flat)])
    assert problem.startswith(measure)
