"""Paths to a message's fields, such as `metadata.source.source_system` or `body.channels.*.unit`."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from nats_sinks.common.memo import Memo

_NESTED = ("metadata", "body")
_PLAIN = ("subject", "message_id", "created_at")

Fields = dict[str, Any]
"""What paths start from, by the names above."""


def checked_path(text: str) -> str:
    root, *steps = text.split(".")
    if not ((root in _NESTED and all(all(step.split("|")) for step in steps)) or (root in _PLAIN and not steps)):
        raise ValueError("must be a path such as metadata.a.b or body.items.*.id, or subject, message_id or created_at")
    return text


class FieldPath:
    def __init__(self, text: str) -> None:
        self.text = text
        self._steps = [step.split("|") for step in text.split(".")]
        self.branches = "*" in text or "|" in text
        self._keys = None if self.branches else text.split(".")
        """For the usual path, which leads to one value at most."""
        self.in_body = self._steps[0] == ["body"]
        self._loose_steps = [set(map(loose_key, keys)) for keys in self._steps if keys != ["*"]]

    def all(self, fields: Fields) -> list[Any]:
        """The values that are there and not null. `*` takes every item of an array, and `a|b` both keys."""
        if self._keys:
            return [] if (value := self.first(fields)) is None else [value]
        found: list[Any] = [fields]
        for keys in self._steps:
            if keys == ["*"]:
                found = [item for value in found if isinstance(value, list) for item in value]
            else:
                found = [value[key] for value in found if isinstance(value, dict) for key in keys if key in value]
        return [value for value in found if value is not None]

    def first(self, fields: Fields) -> Any:
        if not self._keys:
            return next(iter(self.all(fields)), None)
        value: Any = fields
        for key in self._keys:
            if type(value) is not dict:
                return None
            value = value.get(key)
        return value

    def all_loosely(self, fields: Fields) -> list[Any]:
        """Return the values as `all` does, but with keys in any spelling, and through arrays with or without `*`."""
        found: list[Any] = [fields]
        for keys in self._loose_steps:
            holders = [each for each in _items(found) if isinstance(each, dict)]
            found = [value for holder in holders for key, value in holder.items() if _loose_keys[key] in keys]
        return found


class FieldReader:
    """Follows many paths in one pass, and each shared step once. Name all of them before the first `read`."""

    def __init__(self) -> None:
        self._positions: dict[tuple[int, str], int] = {}
        """For each step, by its parent's position and its key, where `read` puts its value."""
        self._branching: list[tuple[int, Callable[[Fields], Any]]] = []

    def first(self, text: str | None) -> int:
        """Return where `read` will have what `FieldPath.first` gives, or None if there is no path."""
        if text is None:
            return self._step(0, "")
        if (path := FieldPath(text)).branches:
            return self._branch(path.first)
        return reduce(self._step, text.split("."), 0)

    def all(self, text: str) -> int:
        """Do as `first`, for `each_of` to give what `FieldPath.all` does."""
        path = FieldPath(text)
        return self._branch(lambda fields: tuple(path.all(fields))) if path.branches else self.first(text)

    def _step(self, parent: int, key: str) -> int:
        return self._positions.setdefault((parent, key), len(self._positions) + 1)

    def _branch(self, find: Callable[[Fields], Any]) -> int:
        self._branching.append((position := self._step(0, f"*{len(self._branching)}"), find))
        return position

    def read(self, fields: Fields) -> list[Any]:
        values: list[Any] = [fields]
        for parent, key in self._positions:
            holder = values[parent]
            values.append(holder.get(key) if type(holder) is dict else None)
        for position, find in self._branching:
            values[position] = find(fields)
        return values


def each_of(found: Any) -> tuple[Any, ...]:
    """Unpack what a FieldReader found. Parsed JSON has no tuples, so one stands for several values."""
    return found if type(found) is tuple else () if found is None else (found,)


def loose_key(key: str) -> str:
    """Spell a key so that `assetId`, `asset_id` and `Asset-ID` are the same."""
    return key.strip().casefold().replace("_", "").replace("-", "")


_loose_keys = Memo(loose_key)


def _items(values: list[Any]) -> list[Any]:
    """Replace each array by its items, at any depth."""
    while any(type(value) is list for value in values):
        values = [item for value in values for item in (value if type(value) is list else [value])]
    return values
