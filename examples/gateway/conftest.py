import base64
import os

import pytest

FIELDS = ["subject", "message_id", "priority", "classification", "labels", "mission_metadata", "security_labels"]


@pytest.fixture
def key():
    return os.urandom(32)


@pytest.fixture
def custody_config(key):
    """The sections of the daemon's config that the gateway must satisfy."""
    rule = {"subject": "mission.>", "algorithm": "hmac-sha256", "key_id": "buoy-1", "signed_fields": FIELDS}
    return {
        "message_authenticity": {"rules": [rule | {"key_b64": base64.b64encode(key).decode()}]},
        "pre_sink_policy": {"rules": [{"require_profiles": True, "require_classification": True}]},
        "followers": {"gateways": {"type": "receipts", "subject": "receipts"}},
    }
