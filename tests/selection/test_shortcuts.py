"""The quick ways to read a field give what parsing everything does."""

import json
import random

import pytest

from nats_sinks.admission.admit import Admission
from nats_sinks.admission.lineage import ids_in, single_ids
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.matching import Matcher
from nats_sinks.audit.probe import scalars
from nats_sinks.audit.selection import Selection
from nats_sinks.common.strictjson import encode
from nats_sinks.config.load import config_from
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.fieldpath import FieldPath
from tests.support.admit import MINIMAL
from tests.support.site import message

CONFIG = config_from(MINIMAL)
LEAVES = ['"x"', '"\\u0078"', '"y"', '""', "7", "1.50", "true", "null", "123456789012345678901234567890"]
KEYS = ['"a"', '"\\u0061"', '"b"', '"value"', '"é"', '"q\\""']
PATHS = ["a", "a.b", "a.a.a", "value", "é", 'q"', 'a.q"', "a.*", "a.*.b", "*.a", "a|b", "a.a|b"]
VALUES = [("x",), ("",), ("1.50", "true"), ("7", "123456789012345678901234567890")]


def json_text(draw, depth=0):
    """Keys may repeat, and may be escaped."""
    kind = draw.choice("ooool" if depth == 0 else "oolvv" if depth < 3 else "v")
    if kind == "v":
        return draw.choice(LEAVES)
    items = [json_text(draw, depth + 1) for _ in range(draw.randrange(4))]
    if kind == "l":
        return f"[{','.join(items)}]"
    return "{" + ", ".join(f"{draw.choice(KEYS)} : {item}" for item in items) + "}"


@pytest.fixture(scope="module")
def records():
    draw, admit = random.Random(0), Admission(CONFIG).admit
    bodies = [json_text(draw) + draw.choice(["", "", "\n", "}"]) for _ in range(1500)]
    messages = [message(body.encode(), {"Nats-Sinks-Mission-Metadata": json_text(draw)}) for body in bodies]
    return [admit(Delivery(*each, "EVENTS", n, n, "custody", n, n)) for n, each in enumerate(messages, 1)]


@pytest.mark.parametrize("root", ["body", "metadata"])
@pytest.mark.parametrize("path", PATHS)
def test_a_scan_takes_the_records_whose_parsed_content_has_the_value(records, root, path):
    keys, field_path = ReaderKeys(CONFIG), FieldPath(f"{root}.{path}")
    contents = list(map(keys.contents, records))
    parts = [[each.body] if root == "body" else each.metadata for each in contents]
    found = [set(scalars([value for part in each for value in field_path.all({root: part})])) for each in parts]
    for values in VALUES:
        matcher = Matcher(Selection({field_path.text: values}), keys)
        meant = [encode(record) for record, has in zip(records, found, strict=True) if has & set(values)]
        assert [encode(record) for record in records if matcher.takes("log", record)] == meant
        assert set(meant) <= set(matcher.sift(list(map(encode, records))))


def test_single_ids_are_all_the_ids_in_their_order():
    draw, answered = random.Random(0), 0
    names, values = ["track_id", "tenant", "source_system", "other"], ["a", "b", "", "c", 7, ["a", "b"], None]

    def fields():
        return {name: draw.choice(values) for name in draw.sample(names, draw.randrange(4))}

    for _ in range(2000):
        holders = draw.sample(["source", "correlation"], draw.randrange(3))
        metadata = fields() | {holder: draw.choice([fields(), "text"]) for holder in holders}
        if (single := single_ids(metadata)) is not None:
            answered += 1
            assert list(single.items()) == ids_in(metadata), json.dumps(metadata)
    assert answered > 200
