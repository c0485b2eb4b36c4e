import pytest
from msgspec.structs import replace

from nats_sinks import Outcome, Record, Sink, SinkOptions, open_store, read_records
from nats_sinks.records.record import delivery_id
from nats_sinks.testing.contract import SinkContract


class TestOurStores(SinkContract):
    @pytest.fixture(autouse=True)
    def _config(self, any_site):
        self.config = any_site.config

    def make_sink(self):
        return open_store(self.config)

    def read_back(self):
        return read_records(self.config)


class MemorySink(Sink):
    """Right, unless it is given another `key` or a `change`."""

    def __init__(self, key=delivery_id, change=lambda record: record, reports=True):
        super().__init__(SinkOptions(type="memory"))
        self.lines, self._key, self._change, self._reports = {}, key, change, reports

    def write_batch(self, records):
        outcomes = {}
        for at, record in enumerate(records):
            if line := self.lines.get(self._key(record)):
                outcomes[at] = Outcome(Record.parse(line).status, redelivered=True)
            else:
                self.lines[self._key(record)] = self._change(record).line()
        return outcomes if self._reports else None


def fails(test, **flaw):
    sink, contract = MemorySink(**flaw), SinkContract()
    contract.make_sink, contract.read_back = lambda: sink, lambda: map(Record.parse, sink.lines.values())
    [name] = [name for name in dir(contract) if name.startswith(f"test_{test}")]
    try:
        getattr(contract, name)()
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize(
    ("test", "flaw"),
    [
        ("a_redelivery", {"key": lambda record: object()}),
        ("a_recreated_stream", {"key": lambda record: record.stream_sequence}),
        ("every_byte", {"change": lambda record: replace(record, payload_layout=None)}),
        ("every_byte", {"change": lambda record: replace(record, headers_base64=None)}),
        ("markings", {"change": lambda record: replace(record, classification=None)}),
        ("a_quarantined", {"reports": False}),
    ],
    ids=["doubles", "drops", "reformats a body", "loses headers", "loses a marking", "hides the first verdict"],
)
def test_the_contract_fails_a_flawed_sink(test, flaw):
    assert fails(test, **flaw) and not fails(test)
