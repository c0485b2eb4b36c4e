"""Decides which store a message goes to, and admits it as that store's config says."""

from collections.abc import Sequence

from nats_sinks.admission.admit import Admission
from nats_sinks.admission.policy import markings_of
from nats_sinks.common import subjects
from nats_sinks.common.memo import Memo
from nats_sinks.config.model import Config
from nats_sinks.config.routing import Route
from nats_sinks.records.envelope import Delivery, NatsEnvelope
from nats_sinks.records.record import Record

Share = tuple[list[Delivery], list[Record]]
"""The messages that go to one store."""


def _matches(route: Route, classification: str | None, tenant: str | None, region: str | None) -> bool:
    """A marking that is missing or ambiguous could be anything, so it matches."""
    if (
        route.classification
        and classification
        and classification.casefold() not in map(str.casefold, route.classification)
    ):
        return False
    if route.tenant and tenant and tenant not in route.tenant:
        return False
    return not (route.region and region and region not in route.region)


class Router:
    """Stores are numbered as in `Config.store_names`, so 0 is `[sink]`."""

    def __init__(self, config: Config, digest_key: bytes | None = None) -> None:
        self._routes, self._names = config.routes, config.store_names
        self.admissions = [Admission(config.for_store(name), digest_key) for name in self._names]
        self._for_subject = Memo(self._routes_for)

    def _routes_for(self, subject: str) -> list[tuple[Route, int]]:
        return [
            (route, self._names.index(route.store))
            for route in self._routes
            if any(subjects.matches(pattern, subject) for pattern in route.subject or [">"])
        ]

    def _store_of(self, envelope: NatsEnvelope) -> int:
        for route, store in self._for_subject[envelope.subject]:
            if not (route.classification or route.tenant or route.region) or _matches(route, *markings_of(envelope)):
                # What policy keeps out of every store leaves a record without content, and needs the DLQ.
                return 0 if self.admissions[0].excludes(envelope) else store
        return 0

    def admit_all(self, deliveries: list[Delivery]) -> Sequence[Share]:
        """Return a share for each store."""
        first = self.admissions[0]
        if len(self.admissions) == 1:
            return [(deliveries, first.admit_all(deliveries))]
        shares: list[list[NatsEnvelope]] = [[] for _ in self.admissions]
        for envelope in first.normalizer.envelopes(deliveries):
            shares[self._store_of(envelope)].append(envelope)
        return [
            ([envelope.delivery for envelope in share], admission.admit_read(share))
            for admission, share in zip(self.admissions, shares, strict=True)
        ]

    def admit(self, delivery: Delivery) -> tuple[str, Record]:
        """Return the name of the message's store, and its record."""
        shares = zip(self._names, self.admit_all([delivery]), strict=True)
        return next((name, records[0]) for name, (_, records) in shares if records)
