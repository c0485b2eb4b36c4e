"""Moves NATS JetStream messages into signed, verifiable stores. These names are the public API."""

# Lazy, since the command line and every pytest run pass through this file.
lazy from nats_sinks.api import check_event, read_envelope, read_records, sign_message, verify_receipt
lazy from nats_sinks.audit.lineage import query_lineage
lazy from nats_sinks.audit.verify import verify
lazy from nats_sinks.config.base import ConfigPath
lazy from nats_sinks.config.load import config_from, load_config
lazy from nats_sinks.config.model import Config, SinkOptions
lazy from nats_sinks.daemon.runner import Runner
lazy from nats_sinks.errors import ConfigError, CustodyError, StoreUnavailable
lazy from nats_sinks.ledger.receipt import Receipt
lazy from nats_sinks.records.envelope import Delivery, NatsEnvelope
lazy from nats_sinks.records.record import Record
lazy from nats_sinks.store.contract import Outcome, Sink
lazy from nats_sinks.store.plugins import open_store
lazy from nats_sinks.store.store import Store

__version__ = "0.2.0"

__all__ = [
    "Config",
    "ConfigError",
    "ConfigPath",
    "CustodyError",
    "Delivery",
    "NatsEnvelope",
    "Outcome",
    "Receipt",
    "Record",
    "Runner",
    "Sink",
    "SinkOptions",
    "Store",
    "StoreUnavailable",
    "check_event",
    "config_from",
    "load_config",
    "open_store",
    "query_lineage",
    "read_envelope",
    "read_records",
    "sign_message",
    "verify",
    "verify_receipt",
]
