"""Admission workers change no result, nothing depends on them, and they are replaced."""

import base64
import os
import shutil
import signal
from pathlib import Path

import pytest

from benchmarks.process import children
from nats_sinks.common.cores import usable_cores
from tests.consumer.helpers import bad
from tests.operations.helpers import patched
from tests.support.site import message, numbered, wait_for

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="there is no helper on one core")


def has_ended(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError, ProcessLookupError:
        return True


def with_workers(count):
    return patched(f"from nats_sinks.daemon import runner\nrunner.worker_count = lambda: {count}")


def start(site, count=1):
    """Returns the daemon, its forker and its workers."""
    site.configure(consumer_management={"ack_wait_seconds": 60})  # So that no redelivery comes to the rescue.
    daemon = site.start(command=with_workers(count))
    (forker,) = children(daemon.pid)
    wait_for(lambda: len(children(forker)) == count)
    return daemon, forker, children(forker)


def store(site, messages):
    site.publish(messages)
    site.wait_until_acked()


def store_backlog(site, daemon, messages):
    """It arrives all at once, so that workers get a share."""
    daemon.send_signal(signal.SIGSTOP)
    site.publish(messages)
    daemon.send_signal(signal.SIGCONT)
    site.wait_until_acked()


def test_records_are_the_same_without_workers(site):
    site.add_dlq()
    site.configure(
        sink={"idempotency": {"strategy": "message_id"}},
        pre_sink_policy={"rules": [{"subject": "events.secret", "allowed_classifications": ["PUBLIC"]}]},
    )
    for n in range(4):
        site.publish(
            [
                message(b"\xff%d" % n, b"NATS/1.0\r\nCity: \xff\r\n\r\n", b"events.\xff"),
                message(b'{\n"n": 1}', {"Nats-Time-Stamp": "1900-01-01", "ce-id": "a"}, metadata={"track_id": n}),
                message(b"{}", {"ce-id": "a"}),
                message(subject="events.secret"),
                bad(),
            ]
            * 100
        )
    # Each of these bytes takes six in a record, so the answer outgrows its slot.
    site.publish([message(headers={"Padding": "\x01" * 2000})] * 500)

    def stored(helper):
        site.configure(delivery={"helper_process": helper})
        site.drain()
        varying = dict.fromkeys(("log_index", "salt", "received_at_ns", "stored_at_ns", "original", "detail"))
        records = [record | varying for record in site.records()]
        site.api("CONSUMER.DELETE.EVENTS.custody")
        for directory in site.store, site.state:
            shutil.rmtree(directory)
        return records

    site.configure(consumer_management={"ack_wait_seconds": 60})
    alone = stored(helper=False)
    assert len(alone) == 2500 and stored(helper=True) == alone


def test_no_two_processes_share_a_salt_data_key_or_nonce(site):
    site.configure(encryption={"key_id": "k", "key_b64": base64.b64encode(bytes(32)).decode()})
    daemon, forker, workers = start(site, 3)
    store(site, numbered(1))  # The daemon admits this itself, and so has a data key before the replacements.
    store_backlog(site, daemon, numbered(4000, 1))
    for worker in workers:
        os.kill(worker, signal.SIGKILL)
    wait_for(lambda: len(set(children(forker)) - set(workers)) == 3)
    store_backlog(site, daemon, numbered(4000, 4001))
    records = site.records()
    sealed = [base64.b64decode(record["payload"]["payload"]) for record in records]
    assert len({body[1:17] for body in sealed}) == 7
    assert len({body[:29] for body in sealed}) == len({record["salt"] for record in records}) == 8001
    assert site.wire("--decrypt") == numbered(8001)


@pytest.mark.parametrize(
    ("count", "then", "said"),
    [(1, None, "is frozen"), (1, signal.SIGCONT, None), (1, signal.SIGKILL, "has ended"), (3, None, "is frozen")],
)
def test_what_a_worker_does_not_answer_is_stored_all_the_same_and_in_order(site, count, then, said):
    daemon, forker, (worker, *others) = start(site, count)
    os.kill(worker, signal.SIGSTOP)
    store_backlog(site, daemon, numbered(3000))
    if then:
        os.kill(worker, then)
    if said:
        daemon.wait_for_log(f"A helper process {said}")
        (new,) = wait_for(lambda: set(children(forker)) - {worker, *others})
        assert has_ended(worker)
        wait_for(lambda: len(list(Path(f"/proc/{new}/fd").iterdir())) == 4)  # Standard streams, and its own channel.
    store_backlog(site, daemon, numbered(3000, 3000))
    last = children(forker)
    daemon.stop()
    assert site.wire() == numbered(6000)
    assert daemon.log.count("A helper process") == (1 if said else 0)
    assert all(map(has_ended, [forker, *last]))


def test_without_its_forker_the_daemon_does_the_work_itself(site):
    daemon, forker, (worker,) = start(site)
    os.kill(forker, signal.SIGKILL)
    os.kill(worker, signal.SIGKILL)
    daemon.wait_for_log("Cannot start a helper process")
    store_backlog(site, daemon, numbered(1000))
    daemon.stop()
    assert site.wire() == numbered(1000)


def test_a_stop_ends_even_frozen_processes(site):
    daemon, forker, (worker,) = start(site)
    os.kill(forker, signal.SIGSTOP)
    os.kill(worker, signal.SIGSTOP)
    daemon.stop()
    assert has_ended(forker) and has_ended(worker)


def test_all_end_with_a_killed_daemon(site):
    daemon, forker, workers = start(site, 2)
    os.kill(workers[0], signal.SIGSTOP)
    daemon.kill()
    assert wait_for(lambda: all(map(has_ended, [forker, *workers])))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_is_a_clean_stop(site, number):
    daemon = site.start(process_group=0)
    os.killpg(daemon.pid, number)
    assert daemon.wait(20) == 0
    assert "helper" not in daemon.log.replace(str(site.directory), "") and "Traceback" not in daemon.log


def test_they_can_be_turned_off(site):
    site.configure(delivery={"helper_process": False})
    assert children(site.start().pid) == []
