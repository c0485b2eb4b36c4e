"""The classifications that a page covers, and the highest of them."""

from collections import Counter

from nats_sinks.config.model import Config

_MAX_UNRANKED = 20


class Markings:
    """Only the config's order ranks them. One that it lacks could be higher than all, so it is always shown."""

    def __init__(self, config: Config) -> None:
        self._order = {name.casefold(): name for name in config.message_metadata.classification.order}
        self._seen: Counter[str | None] = Counter()
        self._unranked: set[str] = set()
        self.not_listed = 0
        """Records with further unranked markings, of which a publisher can make any number."""

    def add(self, marking: str | None, count: int = 1) -> None:
        if marking not in self._seen and (name := self._name(marking)) and name.casefold() not in self._order:
            if len(self._unranked) == _MAX_UNRANKED:
                self.not_listed += count
                return
            self._unranked.add(name)
        self._seen[marking if marking in self._seen else self._name(marking)] += count

    def _name(self, marking: str | None) -> str | None:
        name = (marking or "").strip()
        return self._order.get(name.casefold(), name) or None

    @property
    def highest(self) -> str | None:
        return next((name for name in reversed(self._order.values()) if name in self._seen), None)

    @property
    def unranked(self) -> list[str]:
        return sorted(self._unranked)

    @property
    def unmarked(self) -> int:
        return self._seen[None]

    def counts(self) -> list[tuple[str | None, int]]:
        return self._seen.most_common()
