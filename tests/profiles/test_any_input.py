"""No event makes admission raise, or makes a record that cannot be read back."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.admission.admit import Admission
from nats_sinks.config.load import config_from
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import Record
from tests.profiles.helpers import EXAMPLES, FILES, GONE, as_message, changed
from tests.support.admit import MINIMAL
from tests.support.site import message

EDGES = [
    *(None, True, 0, -1, 2**63, 2**64, -(2**64), 10**400, 1e308, 5e-324, float("nan"), [], {}, [[None]], {"": 1}),
    *("", "\0", "\ud800", "9" * 24, "9" * 5000, "١٢", "0001-01-01T00:00:00+23:59", "2261-12-31T23:59:59-23:59"),
]
VALUES = st.recursive(
    st.sampled_from(EDGES) | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def check():
    admission = Admission(config_from(MINIMAL | {"artifacts": {"bucket": "b", "directory": "d"}}))

    def check(event):
        record = admission.admit(Delivery(*event, "EVENTS", 1, 1, "custody", 1, 1))
        assert msgspec.json.decode(msgspec.json.encode(record), type=Record).delivery().body == event.body

    return check


def places(name):
    """Each place in the example, and each field at the top of the schema."""

    def below(value, path):
        yield path
        children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        for key, child in children:
            yield from below(child, f"{path}.{key}")

    schema = next(each for each in FILES.values() if each["x-custody"]["name"] == name)
    optional = [f"metadata.{key}" for key in (*schema.get("properties", ()), "provenance")]
    return [path for root, value in EXAMPLES[name].items() for path in below(value, root)], optional


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_field_takes_every_edge_value(check, name):
    present, optional = places(name)
    for path in present + optional:
        for value in EDGES + [GONE] * (path in present and "." in path):
            check(as_message(changed(name, {path: value})))


@pytest.mark.parametrize("name", EXAMPLES)
@given(data=st.data())
def test_any_value_in_any_field_gets_a_verdict(check, name, data):
    present, optional = places(name)
    changes = data.draw(st.dictionaries(st.sampled_from(present + optional), VALUES, min_size=1, max_size=3))
    # Inner paths first, while their parents are still there.
    check(as_message(changed(name, dict(sorted(changes.items(), reverse=True)))))


@given(name=st.sampled_from(sorted(EXAMPLES)), body=st.binary())
def test_any_body_gets_a_verdict(check, name, body):
    check(message(body, metadata=EXAMPLES[name]["metadata"]))
