"""Moves NATS JetStream messages into signed, verifiable stores. These names are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from nats_sinks.api import check_event, read_envelope, read_records, sign_message, verify_receipt
    from nats_sinks.audit.lineage import query_lineage
    from nats_sinks.audit.verify import verify
    from nats_sinks.config.base import ConfigPath
    from nats_sinks.config.load import config_from, load_config
    from nats_sinks.config.model import Config, SinkOptions
    from nats_sinks.daemon.runner import Runner
    from nats_sinks.errors import ConfigError, CustodyError, StoreUnavailable
    from nats_sinks.ledger.receipt import Receipt
    from nats_sinks.records.envelope import Delivery, NatsEnvelope
    from nats_sinks.records.record import Record
    from nats_sinks.store.contract import Outcome, Sink
    from nats_sinks.store.plugins import open_store
    from nats_sinks.store.store import Store
else:
    # Imported on first use: the command line and every pytest run pass through this file.
    _HOMES = {
        "api": ("check_event", "read_envelope", "read_records", "sign_message", "verify_receipt"),
        "audit.lineage": ("query_lineage",),
        "audit.verify": ("verify",),
        "config.base": ("ConfigPath",),
        "config.load": ("config_from", "load_config"),
        "config.model": ("Config", "SinkOptions"),
        "daemon.runner": ("Runner",),
        "records.envelope": ("Delivery", "NatsEnvelope"),
        "errors": ("ConfigError", "CustodyError", "StoreUnavailable"),
        "ledger.receipt": ("Receipt",),
        "records.record": ("Record",),
        "store.contract": ("Outcome", "Sink"),
        "store.store": ("Store",),
        "store.plugins": ("open_store",),
    }

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]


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
