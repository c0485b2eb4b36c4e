"""Takes out of a header block what would steer the server, and leaves every other byte. No I/O."""

import re

from nats_sinks.config.model import Config

_VERSION = b"NATS/1.0"
# Older servers obey these wherever they stand, also within another header.
_OBEYED_ANYWHERE = re.compile(rb"Nats-(?:Rollup|Expected-[\w-]{1,40}):")


class HeaderFilter:
    """The names `Nats-*` are the server's, and each release gives meaning to more. So only known ones pass."""

    def __init__(self, config: Config, *, keep_ids: bool) -> None:
        markings = config.message_metadata
        ours = [each.header for each in (markings.priority, markings.classification, markings.labels)]
        ours += [config.mission_metadata.header, "Nats-Time-Stamp", *(["Nats-Msg-Id"] if keep_ids else [])]
        self._passing = {name.lower().encode() for name in ours}

    def apply(self, block: bytes) -> tuple[bytes, list[str]]:
        """Return the block to send, and the names of what was taken out."""
        if not block:
            return block, []
        first, *lines = block.split(b"\r\n")
        # A status, as in `NATS/1.0 404`, would pass for the server's own with a consumer.
        kept, dropped = [_VERSION], [] if first == _VERSION else ["the status line"]
        for line in lines:
            name = line.partition(b":")[0].strip()
            if self._is_reserved(name.lower()) or _OBEYED_ANYWHERE.search(line):
                dropped.append(name[:100].decode(errors="replace"))
            else:
                kept.append(line)
        if dropped and not any(kept[1:]):
            return b"", dropped
        return b"\r\n".join(kept), dropped

    def _is_reserved(self, name: bytes) -> bool:
        return name.startswith(b"nats-") and not name.startswith(b"nats-sinks-") and name not in self._passing
