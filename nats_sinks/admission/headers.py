"""Picks the headers that we read out of a header block."""

import re
from collections.abc import Callable
from contextlib import suppress

from nats_sinks.admission.context import ATTRIBUTES
from nats_sinks.common.memo import Memo
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError

MARKINGS = frozenset({"priority", "classification", "labels", "mission_metadata", "security_labels"})

_MAX_LAYOUTS = 4
_MAX_LAYOUT_LINES = 40
_MAX_LAYOUT_LENGTH = 4096
_RELEARN_MISSES = 4096

_FIXED = {
    "nats-msg-id": "message_id",
    "nats-time-stamp": "created_at",
    "nats-sinks-security-labels": "security_labels",
    "nats-sinks-authenticity-algorithm": "signature_algorithm",
    "nats-sinks-authenticity-key-id": "signature_key_id",
    "nats-sinks-authenticity-signature": "signature",
    **{f"ce-{name}": f"ce_{name}" for name in ATTRIBUTES},
    "content-type": "content_type",
    "nats-sequence": "republished",
    "traceparent": "traceparent",
}


class HeaderReader:
    def __init__(self, config: Config) -> None:
        markings = config.message_metadata
        chosen = {
            "priority": markings.priority.header,
            "classification": markings.classification.header,
            "labels": markings.labels.header,
        }
        if config.mission_metadata.enabled:
            chosen["mission_metadata"] = config.mission_metadata.header
        meanings = dict(_FIXED)
        for meaning, header in chosen.items():
            if (taken := meanings.setdefault(header.lower(), meaning)) != meaning:
                raise ConfigError(f"The header {header} is set for {meaning}, but carries {taken}. Pick another.")
        self._meanings = Memo[str, str | None](lambda name: meanings.get(name.strip().lower()))

        self._layouts: list[Callable[[str], re.Match[str] | None]] = []
        self._misses = 0

    def read_all(self, blocks: list[str]) -> tuple[list[dict[str, str]], dict[int, tuple[str, ...]]]:
        """Return each block's first value of each known header; and by position, markings that have two values."""
        if self._layouts and all(matches := list(map(self._layouts[0], blocks))):
            return list(map(re.Match.groupdict, matches)), {}  # type: ignore[arg-type]
        each = list(map(self._read, blocks))
        return [found for found, _ in each], {at: ambiguous for at, (_, ambiguous) in enumerate(each) if ambiguous}

    def _read(self, block: str) -> tuple[dict[str, str], tuple[str, ...]]:
        for layout in self._layouts:
            if match := layout(block):
                return match.groupdict(), ()
        meanings = self._meanings
        found: dict[str, str] = {}
        ambiguous: tuple[str, ...] = ()
        for line in block.split("\r\n"):
            name, _, value = line.partition(":")
            if (meaning := meanings[name]) and (value := value.strip()):
                if meaning not in found:
                    found[meaning] = value
                elif found[meaning] != value and meaning in MARKINGS and meaning not in ambiguous:
                    ambiguous += (meaning,)
        self._misses += 1
        # Soon at first, then rarely: compiling costs as much as reading a few hundred blocks.
        if self._misses % _RELEARN_MISSES == 0 or self._misses in (2, 8, 32, 128, 512):
            self._learn(block, found)
        return found, ambiguous

    def _learn(self, block: str, found: dict[str, str]) -> None:
        """A gateway sends the same names in the same order, and one pattern for that reads twice as fast."""
        parts = []
        for name, colon, _ in (line.partition(":") for line in block.split("\r\n", _MAX_LAYOUT_LINES)):
            meaning = self._meanings[name]
            value = rf" *(?P<{meaning}>\S.*)(?<!\s)" if meaning else ".*"
            parts.append(re.escape(name + colon) + value * bool(colon))
        if len(parts) <= _MAX_LAYOUT_LINES and len(pattern := "\r\n".join(parts)) < _MAX_LAYOUT_LENGTH:
            with suppress(re.error):  # A known header is there twice.
                layout = re.compile(pattern).fullmatch
                if (match := layout(block)) and match.groupdict() == found:
                    self._layouts = [layout, *self._layouts[: _MAX_LAYOUTS - 1]]
