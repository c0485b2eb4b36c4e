"""The files that a released version left in the state directory must still be understood."""

from pathlib import Path

import msgspec

from nats_sinks.daemon.head_start import _Stop
from nats_sinks.daemon.ownership import _SavedTag
from nats_sinks.store.routing import read_routing

SAMPLE = Path(__file__).parent / "state-v1"
DEFAULT_STORE = "4617183c39d92bf2c8d3e0ae"


def only_file(folder):
    (path,) = (SAMPLE / folder).iterdir()
    return path


def test_the_stores_that_go_together():
    assert read_routing(only_file("routes")).stores == {DEFAULT_STORE: "default", "01337868a9352e647fec26b0": "secret"}


def test_the_store_of_a_consumer_that_cannot_be_changed():
    tag = msgspec.json.decode(only_file("consumers").read_bytes(), type=_SavedTag)
    assert (tag.stream, tag.consumer, tag.store, tag.changes) == ("EVENTS", "custody", DEFAULT_STORE, 0)


def test_where_the_sources_stood_at_a_clean_stop():
    (source,) = msgspec.json.decode(only_file("stops").read_bytes(), type=_Stop).sources
    assert (source.delivered, source.stream_last.sequence) == (2, 2)
