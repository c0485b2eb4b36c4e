"""Whatever a sink returns or raises, nothing is acknowledged wrongly, and the daemon neither hangs nor leaks."""

import asyncio
import subprocess
import sys
import threading

import pytest

from nats_sinks import CustodyError, Outcome, Runner, Sink, SinkOptions
from tests.consumer.helpers import bad
from tests.support.site import numbered


class OddSink(Sink):
    """Raises `error` from the first two calls of `method`, and answers each batch with `answer`."""

    def __init__(self, method=None, error=None, answer=None):
        super().__init__(SinkOptions(type="odd"))
        self.sequences, self.faults = [], 0
        self._method, self._error, self._answer = method, error, answer

    def _called(self, method):
        if method == self._method and self.faults < 2:
            self.faults += 1
            raise self._error("private")

    def start(self):
        self._called("start")

    def describe(self):
        self._called("describe")
        return "odd"

    def write_batch(self, records):
        sequences = [record.stream_sequence for record in records]
        records[0].stream_sequence = 0  # A repeat must not see this.
        self._called("write_batch")
        self.sequences += sequences
        return self._answer

    def tick(self):
        self._called("tick")

    def stop(self):
        self._called("stop")


def drain(site, sink):
    asyncio.run(asyncio.wait_for(Runner(site.config, sink=sink).run(drain=True), 60))


@pytest.mark.parametrize(
    "answer",
    [
        {0: Outcome("failed")},
        {0: Outcome("failed", redelivered=True)},
        {0: Outcome("erased")},
        {0: Outcome("quarantined", ["reason"])},
        {0: "stored"},
        {1: Outcome("stored")},
        {0.0: Outcome("stored")},
        Outcome("failed"),
        [Outcome("stored")],
        False,
    ],
    ids=repr,
)
def test_an_answer_that_is_no_verdict_is_refused_and_nothing_is_acknowledged(site, answer):
    site.publish(numbered(1))
    with pytest.raises(CustodyError, match="nothing of its batch was acknowledged"):
        drain(site, OddSink(answer=answer))
    assert site.consumer()["num_ack_pending"] == 1


@pytest.mark.parametrize("status", ["stored", "duplicate"])
def test_a_sink_cannot_keep_a_rejected_message_from_the_dlq(site, status):
    site.add_dlq()
    site.publish([bad()])
    drain(site, OddSink(answer={0: Outcome(status)}))
    assert len(site.stream_messages("REJECTS")) == 1


@pytest.mark.parametrize("error", [StopIteration, asyncio.CancelledError, SystemExit, KeyboardInterrupt, ValueError])
def test_any_exception_from_any_method_is_a_fault_like_another(site, caplog, error):
    async def run(sink, faults):
        runner = Runner(site.config, sink=sink)
        task = asyncio.create_task(runner.run())
        async with asyncio.timeout(60):
            while not task.done() and not (sink.sequences and sink.faults >= faults):
                await asyncio.sleep(0.01)
            await asyncio.to_thread(site.wait_until_acked)
            runner.stop()
            await task

    for sequence, method in enumerate(["start", "describe", "write_batch", "tick", "stop"], 1):
        site.publish(numbered(1))
        asyncio.run(run(sink := OddSink(method, error), faults=0 if method == "stop" else 2))
        assert (sink.sequences, sink.faults) == ([sequence], 1 if method == "stop" else 2)
    assert f"{error.__name__} from the sink" in caplog.text and "private" not in caplog.text


@pytest.mark.parametrize("fault", ["no server", "no stream", "stop"])
def test_a_run_that_fails_leaves_no_thread(site, fault):
    class FailsToStop(OddSink):
        def stop(self):
            raise CustodyError("Cannot stop.")

    if fault == "no server":
        site.server.stop()
    elif fault == "no stream":
        site.api("STREAM.DELETE.EVENTS")
    before = set(threading.enumerate())
    with pytest.raises(CustodyError):
        drain(site, FailsToStop() if fault == "stop" else OddSink())
    assert set(threading.enumerate()) <= before


FAILS_TO_CONNECT = """
import asyncio, os, sys
import nats_sinks
from pathlib import Path
for _ in range(3):
    try:
        asyncio.run(nats_sinks.Runner(nats_sinks.load_config(Path(sys.argv[1])), fork=True).run())
    except nats_sinks.CustodyError:
        print("failed")
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no child")
"""


def test_a_run_that_fails_to_connect_leaves_no_process(site):
    site.server.stop()
    done = subprocess.run([sys.executable, "-c", FAILS_TO_CONNECT, site.path], capture_output=True, timeout=60)
    assert done.stdout.splitlines() == [b"failed"] * 3 + [b"no child"], done.stderr
