"""What to do about keys of a nats-sinks config. Paths have no list positions."""

REPLACED_KEYS = {
    "delivery.batch_timeout_ms": "Remove it: a batch is whatever arrived during the last commit.",
    "custody": "Remove it: every record is hashed and signed. The signing key is under `ledger`.",
    "security_labels": "Remove it: the header Nats-Sinks-Security-Labels is always read.",
    "metrics.snapshot_file": "Remove it: Prometheus reads the metrics at `metrics.listen`.",
    **dict.fromkeys(
        (f"encryption.{at}{key}" for at in ("", "rules.") for key in ("algorithm", "tag_length")),
        "Remove it: bodies are always encrypted with AES-256-GCM, and a tag of 16 bytes.",
    ),
}

REQUIRED_KEYS = {
    "message_authenticity.rules.signed_fields": (
        'is required. For publishers that sign as nats-sinks does by default, set it to ["subject", "message_id"]. '
        "A field that it leaves out can be changed in transit"
    ),
}
