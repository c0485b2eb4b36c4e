"""Marked messages, the routes that are tried, and where those allow each message. It imports nothing of the product."""

from typing import Any, NamedTuple

from campaign.messages import Messages

STORES = "default", "secret", "tenant"
_GUARD = {"store": "secret", "classification": ["SECRET"]}
ROUTE_SETS: list[list[dict[str, Any]]] = [
    [_GUARD],
    [_GUARD, {"store": "tenant", "tenant": ["beta"]}],
    [_GUARD | {"classification": ["SECRET", "RESTRICTED"]}, {"store": "tenant", "subject": ["alpha.s1", "bravo.s2"]}],
    [_GUARD, {"store": "tenant", "classification": ["RESTRICTED"], "tenant": ["alpha"]}],
]

_CLASSIFICATIONS = [["PUBLIC"], ["SECRET"], ["RESTRICTED"], ["PUBLIC"], [], ["secret"], ["PUBLIC", "SECRET"]]
_TENANTS = "alpha", "beta", "gamma", None


def _has_broken_metadata(number: int) -> bool:
    return number % 101 == 0


class Markings(NamedTuple):
    """None is missing or ambiguous."""

    subject: str
    classification: str | None
    tenant: str | None

    def store_under(self, routes: list[dict[str, Any]]) -> str:
        for route in routes:
            if all(value is None or value in route.get(key, [value]) for key, value in self._asdict().items()):
                return str(route["store"])
        return "default"


class MarkedMessages(Messages):
    def is_malformed(self, number: int) -> bool:
        return _has_broken_metadata(number) or len(_CLASSIFICATIONS[number % 7]) > 1

    def markings(self, number: int) -> Markings:
        given = _CLASSIFICATIONS[number % 7]
        tenant = None if _has_broken_metadata(number) else _TENANTS[number % 4]
        return Markings(f"{self._root.decode()}.s{number % 3}", given[0].upper() if len(given) == 1 else None, tenant)

    def make(self, number: int) -> tuple[bytes, bytes, bytes]:
        subject, _, tenant = self.markings(number)
        metadata = '{"tenant":' if _has_broken_metadata(number) else f'{{"tenant":"{tenant}"}}' if tenant else "{}"
        lines = [f"Nats-Sinks-Classification: {each}" for each in _CLASSIFICATIONS[number % 7]]
        headers = "\r\n".join(["NATS/1.0", *lines, f"Nats-Sinks-Mission-Metadata: {metadata}", "", ""])
        return subject.encode(), headers.encode(), b'{"n":"~#%d#~"}' % number
