"""Paths to a message's fields, such as `metadata.source.source_system` or `body.channels.*.unit`."""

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
        self._keys = None if "*" in text or "|" in text else text.split(".")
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


def loose_key(key: str) -> str:
    """Spell a key so that `assetId`, `asset_id` and `Asset-ID` are the same."""
    return key.strip().casefold().replace("_", "").replace("-", "")


_loose_keys = Memo(loose_key)


def _items(values: list[Any]) -> list[Any]:
    """Replace each array by its items, at any depth."""
    while any(type(value) is list for value in values):
        values = [item for value in values for item in (value if type(value) is list else [value])]
    return values
