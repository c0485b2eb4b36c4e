"""What the state directory knows of the stores that share a daemon's messages, whatever the config says now."""

from contextlib import suppress
from pathlib import Path

import msgspec

from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.store.store import Store


class Routing(msgspec.Struct, tag_field="schema", tag="nats_sinks.routes.v1"):
    digest: str
    changed_at_ns: int
    stores: dict[str, str]
    """By identity, the name of each."""


def read_routing(path: Path) -> Routing | None:
    with suppress(FileNotFoundError, *NOT_JSON):
        return msgspec.json.decode(path.read_bytes(), type=Routing)
    return None


def partners_of(store: Store) -> dict[str, str]:
    """Return, by identity, the names of the other stores that a daemon wrote together with this one."""
    with suppress(PermissionError):  # An auditor may be shut out of the state directory.
        for routing in filter(None, map(read_routing, store.state.directory.glob("routes/*.json"))):
            if (own := store.known_id()) in routing.stores:
                return {each: name for each, name in routing.stores.items() if each != own}
    return {}
