"""The tests that any sink must pass. Subclass `SinkContract` in your own test file."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from nats_sinks.admission.admit import Admission
from nats_sinks.config.load import config_from
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import Record
from nats_sinks.store.contract import Sink
from nats_sinks.testing.custody import running_custody

_BAD_METADATA = b"NATS/1.0\r\nNats-Sinks-Mission-Metadata: {\r\n\r\n"
_MARKED = (
    b"NATS/1.0\r\nNats-Msg-Id: a\r\nNats-Sinks-Classification: PUBLIC\r\nNats-Sinks-Labels: x;y\r\n"
    b'Nats-Sinks-Mission-Metadata: {"profile":"unknown","track_id":"T-1"}\r\n\r\n'
)
_AWKWARD = [
    (b"mission.a", b"", b""),
    (b"mission.\xff", b"NATS/1.0\r\nCity: Troms\xf8\r\nCity: again\r\n\r\n", bytes(range(256))),
    (b"mission.b", b"NATS/1.0\r\nNats-Msg-Id: " + b"x" * 5000 + b"\r\n\r\n", b'{\r\n "n": 12345678901234567.890 }\n'),
    (b"mission.c'; --", b"NATS/1.0\r\nNats-Sinks-Priority: a\0b\r\n\r\n", b'"\\u0000"'),
    (b"mission.d", b"", b"a" * 2**20),
]


def _records(sequences: Iterable[int], headers: bytes = b"", life: int = 1) -> list[Record]:
    return _admitted(
        [Delivery(b"mission.a", headers, b"%d" % n, "S", n, life * 10**9 + n, "c", n, 1) for n in sequences]
    )


def _admitted(deliveries: Sequence[Delivery]) -> list[Record]:
    config = config_from({"nats": {"stream": "S", "consumer": "c"}, "sink": {"type": "file", "directory": "unused"}})
    return list(map(Admission(config).admit, deliveries))


class SinkContract:
    """Give the subclass a name that starts with `Test`, and these two methods."""

    directory: Path
    """Empty at the start of each test."""

    def make_sink(self) -> Sink:
        """A sink that is not started. Within one test, each call must give one for the same destination."""
        raise NotImplementedError

    def read_back(self) -> Iterable[Record]:
        """All that the destination holds, read as another process would."""
        raise NotImplementedError

    @pytest.fixture(autouse=True)
    def _own_directory(self, tmp_path: Path) -> None:
        self.directory = tmp_path

    @contextmanager
    def _started(self) -> Iterator[Sink]:
        sink = self.make_sink()
        try:
            sink.start()
            yield sink
        finally:
            sink.stop()

    def _sequences(self) -> list[int]:
        return sorted(record.stream_sequence for record in self.read_back())

    def test_a_batch_can_be_read_as_soon_as_write_batch_returns(self) -> None:
        with self._started() as sink:
            sink.write_batch(_records([1, 2, 3]))
            sink.tick()
            assert self._sequences() == [1, 2, 3]

    def test_every_byte_comes_back(self) -> None:
        sent = [Delivery(*wire, "S", n, 2**62 + n, "c", n, 1) for n, wire in enumerate(_AWKWARD, 1)]
        with self._started() as sink:
            sink.write_batch(_admitted(sent))
        assert sorted((record.delivery() for record in self.read_back()), key=lambda each: each.stream_sequence) == sent

    def test_markings_metadata_and_flags_come_back(self) -> None:
        [record] = _records([1], _MARKED)
        sent = replace(record, log_index=0, stored_at_ns=0).line()
        with self._started() as sink:
            sink.write_batch([record])
        assert [replace(each, log_index=0, stored_at_ns=0).line() for each in self.read_back()] == [sent]

    def test_a_redelivery_adds_nothing_in_one_batch_the_next_or_after_a_restart(self) -> None:
        with self._started() as sink:
            sink.write_batch(_records([1, 3, 1]))
            sink.write_batch(_records([2, 3]))
        with self._started() as sink:
            sink.write_batch(_records([1, 2, 4]))
        assert self._sequences() == [1, 2, 3, 4]

    def test_a_recreated_streams_messages_are_new(self) -> None:
        with self._started() as sink:
            sink.write_batch(_records([1, 2]))
            sink.write_batch(_records([1], life=2))
        assert self._sequences() == [1, 1, 2]

    def test_a_quarantined_record_is_kept_and_its_verdict_stands(self) -> None:
        with self._started() as sink:
            sink.write_batch(_records([1], _BAD_METADATA))
            outcomes = sink.write_batch(_records([1])) or {}
        assert [(each.status, each.reason) for each in self.read_back()] == [
            ("quarantined", "mission_metadata_invalid")
        ]
        assert 0 in outcomes, "return the earlier verdict of a redelivery, or its DLQ copy can be skipped"
        assert (outcomes[0].status, outcomes[0].redelivered) == ("quarantined", True)

    def test_stop_is_safe_without_a_start(self) -> None:
        self.make_sink().stop()
        with self._started() as sink:
            sink.write_batch(_records([1]))
        assert self._sequences() == [1]

    def test_it_stores_what_the_runner_brings_from_a_real_server(
        self, tmp_path_factory: pytest.TempPathFactory
    ) -> None:
        with running_custody(tmp_path_factory.mktemp("custody"), {}, sink=self.make_sink()) as custody:
            sent = [custody.publish("mission.a", {"n": number}) for number in range(20)]
            custody.wait(60)
        assert self._sequences() == sent
