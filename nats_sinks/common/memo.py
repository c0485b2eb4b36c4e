"""A bounded cache for the hot path."""

from collections.abc import Callable

_MAX_ENTRIES = 16_384
_MAX_KEY_LENGTH = 512


class Memo[K: (str, bytes), V](dict[K, V]):
    """`memo[key]` is `compute(key)`. Publishers choose the keys, so count and length are both bounded."""

    def __init__(self, compute: Callable[[K], V]) -> None:
        self._compute: Callable[[K], V] = compute

    def __missing__(self, key: K) -> V:
        value = self._compute(key)
        if len(key) <= _MAX_KEY_LENGTH:
            if len(self) >= _MAX_ENTRIES:
                self.clear()
            self[key] = value
        return value
