"""A message at a limit passes. One step past it, or far past it with little memory, it gets the stated verdict."""

import json

import pytest

from nats_sinks.jetstream.framing import Framer
from tests.limits.capped import capped, needs_cap
from tests.support.admit import admit
from tests.support.site import METADATA, message

LABELS = "Nats-Sinks-Security-Labels"


def sized(size):
    return '{"owner":"%s"}' % ("x" * (size - 12))


def nested(levels):
    return '{"a":' * levels + "1" + "}" * levels


def numbers(size):
    """The JSON that takes the most memory to parse."""
    return ("[" + "[]," * (size // 3 - 2) + "1]").ljust(size)


HEADER_LIMITS = {
    "metadata bytes": (METADATA, sized, 8192, "larger than 8192 bytes"),
    "metadata levels": (METADATA, nested, 16, "more than 16 levels"),
    "security label bytes": (LABELS, sized, 8192, "larger than 8192 bytes"),
    "security label levels": (LABELS, nested, 16, "more than 16 levels"),
}
BODY_LIMITS = {"levels": (nested, 100), "bytes": (sized, 8 * 2**20)}


@pytest.mark.parametrize("name", HEADER_LIMITS)
def test_a_header_is_quarantined_from_one_past_its_limit(name):
    header, make, limit, detail = HEADER_LIMITS[name]
    assert admit(message(headers={header: make(limit)}))["status"] == "stored"
    assert detail in admit(message(headers={header: make(limit + 1)}))["detail"]


@pytest.mark.parametrize("name", BODY_LIMITS)
def test_a_json_body_is_kept_as_text_from_one_past_its_limit(name):
    make, limit = BODY_LIMITS[name]
    assert [admit(message(make(size).encode()))["payload_format"] for size in (limit, limit + 1)] == ["json", "text"]


@needs_cap
@pytest.mark.parametrize(
    ("make", "size", "kept_as"), [(numbers, 8 * 2**20, "json"), (numbers, 2**26, "text"), (nested, 10**6, "text")]
)
def test_the_costliest_bodies_are_admitted_in_bounded_memory(offline, make, size, kept_as):
    (body := offline.directory / "body").write_text(make(size))
    verdict = json.loads(capped("check-event", offline.path, "--body", body, "--format", "json", code=0))
    body.unlink()
    assert verdict["payload_format"] == kept_as


@needs_cap
def test_headers_far_past_their_limits_are_quarantined_in_bounded_memory(offline):
    events = [{"headers": {header: text}} for header in (METADATA, LABELS) for text in (numbers(2**22), nested(1300))]
    (file := offline.directory / "events.json").write_text(json.dumps(events))
    verdicts = json.loads(capped("check-event", offline.path, file, "--format", "json", code=1))
    assert [each["reason"] for each in verdicts] == ["mission_metadata_invalid"] * 2 + ["security_labels_invalid"] * 2


@needs_cap
def test_a_million_lineage_values_are_quarantined_in_bounded_memory(offline):
    (profiles := offline.directory / "profiles").mkdir()
    declared = {"name": "many", "version": 1, "lineage": {"item": "body.items"}}
    (profiles / "many.json").write_text(json.dumps({"type": "object", "x-custody": declared}))
    offline.configure(mission_metadata={"profile_dirs": [str(profiles)]})
    (body := offline.directory / "body").write_text(json.dumps({"items": list(range(10**6))}))
    said = capped("check-event", offline.path, "--metadata", '{"profile":"many"}', "--body", body, code=1)
    assert "more than 10000 values" in said


def test_a_protocol_line_without_an_end_is_refused_past_a_mebibyte():
    framer = Framer("S", "C")
    framer.feed(b"x" * 2**20, 1)
    with pytest.raises(ValueError, match="has no end"):
        framer.feed(b"x", 1)
