"""Admission with no server."""

import json

from nats_sinks.admission.admit import Admission
from nats_sinks.common.strictjson import encode
from nats_sinks.config.load import config_from
from nats_sinks.records.envelope import Delivery

MINIMAL = {"nats": {"stream": "EVENTS", "consumer": "custody"}, "sink": {"type": "file", "directory": "store"}}


def admit(message, **sections):
    """The record, as a reader of its JSON sees it."""
    delivery = Delivery(*message, "EVENTS", 1, 1, "custody", 1, 1)
    return json.loads(encode(Admission(config_from(MINIMAL | sections)).admit(delivery)))
