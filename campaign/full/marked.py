"""Marked messages, and where and for how long the configs allow each. It imports nothing of the product."""

from functools import lru_cache
from typing import Any, NamedTuple

from campaign.messages import Messages

STREAMS = "ALPHA", "BRAVO"
MARKED_STORES = "default", "secret", "tenant"
BULK_STORE, BULK_SUBJECT = "bulk", "bravo.bulk"
STORES = *MARKED_STORES, BULK_STORE

_BULK = {"store": BULK_STORE, "subject": [BULK_SUBJECT]}
_GUARD = {"store": "secret", "classification": ["SECRET"]}
_SOME_SUBJECTS = ["alpha.s1.brief", "alpha.s1.slow", "bravo.s2.brief", "bravo.s2.lasting"]
ROUTE_SETS: list[list[dict[str, Any]]] = [
    [_BULK, _GUARD, {"store": "tenant", "tenant": ["gamma"]}],
    [_BULK, _GUARD, {"store": "tenant", "tenant": ["beta"]}],
    [_BULK, _GUARD | {"classification": ["SECRET", "RESTRICTED"]}, {"store": "tenant", "subject": _SOME_SUBJECTS}],
    [_BULK, _GUARD, {"store": "tenant", "classification": ["RESTRICTED"], "tenant": ["alpha"]}],
]

KEEP_SECONDS = {"brief": 2, "slow": 45}
"""By the last word of a subject. No rule names `lasting`."""
RULES = [
    *({"subject": f"*.*.{life}", "keep": f"{seconds}s"} for life, seconds in KEEP_SECONDS.items()),
    {"subject": "*.*.slow", "classification": "RESTRICTED", "keep": "1y"},
    {"subject": BULK_SUBJECT, "keep": "1y"},
]
TRACKS = [f"track-{number:02}" for number in range(12)]
"""What holds are placed on."""

_CLASSIFICATIONS = [["SECRET"], ["secret"], [], ["PUBLIC", "SECRET"], *[["RESTRICTED"]] * 3, *[["PUBLIC"]] * 12]
_TENANTS = "alpha", "beta", "gamma", "delta", "delta", "delta", None
_LIVES = "brief", "slow", "brief", "lasting"
_LIFE_EVERY, _TRACK_EVERY = 400, 130
"""Neighbours share a fate, so that their tombstones shrink to runs."""
_MARKED_EVERY = 512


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


class Marked(NamedTuple):
    markings: Markings
    track: str
    is_malformed: bool
    keep_seconds: int | None
    """None if it outlives the run."""
    headers: bytes


@lru_cache(1)
def marked(stream: str, number: int) -> Marked:
    given, life = _CLASSIFICATIONS[number % len(_CLASSIFICATIONS)], _LIVES[number // _LIFE_EVERY % len(_LIVES)]
    track, is_cut_short = TRACKS[number // _TRACK_EVERY % len(TRACKS)], number % 101 == 0
    tenant = None if is_cut_short else _TENANTS[number % len(_TENANTS)]
    rest = ',"tenant":' if is_cut_short else f',"tenant":"{tenant}"}}' if tenant else "}"
    lines = [f"Nats-Sinks-Classification: {each}" for each in given]
    headers = "\r\n".join(["NATS/1.0", *lines, f'Nats-Sinks-Mission-Metadata: {{"track_id":"{track}"{rest}', "", ""])
    markings = Markings(f"{stream.lower()}.s{number % 3}.{life}", given[0].upper() if len(given) == 1 else None, tenant)
    is_ambiguous = len(given) > 1
    is_kept_a_year = life == "slow" and (is_ambiguous or given == ["RESTRICTED"])
    keep_seconds = None if is_kept_a_year else KEEP_SECONDS.get(life)
    return Marked(markings, track, is_cut_short or is_ambiguous, keep_seconds, headers.encode())


def is_bulk(stream: str, number: int) -> bool:
    """Most of one stream is bare messages, which cost the least and go to a store of their own."""
    return stream == "BRAVO" and number % _MARKED_EVERY > 0


class MarkedMessages(Messages):
    def __init__(self, seed: int, stream: str) -> None:
        self._stream, self._bulk_subject = stream, BULK_SUBJECT.encode()
        self._body = b'{"seed":%d,"n":"~#%%d#~","v":1.10}' % seed

    def is_malformed(self, number: int) -> bool:
        return not is_bulk(self._stream, number) and marked(self._stream, number).is_malformed

    def make(self, number: int) -> tuple[bytes, bytes, bytes]:
        if is_bulk(self._stream, number):
            return self._bulk_subject, b"", self._body % number
        message = marked(self._stream, number)
        return message.markings.subject.encode(), message.headers, self._body % number
