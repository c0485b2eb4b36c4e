"""Records as CSV that Excel opens rightly. No cell is a formula, whatever a publisher wrote."""

import codecs
import re
from functools import lru_cache
from typing import BinaryIO

from msgspec import Raw

from nats_sinks.audit.columns import Columns
from nats_sinks.audit.export import Rows, in_groups
from nats_sinks.audit.search import DAMAGED_CONTENT
from nats_sinks.common.memo import Memo
from nats_sinks.common.strictjson import decode
from nats_sinks.common.times import format_time

MAX_ROWS = 2**20 - 1
"""What Excel takes, below the headings."""

_MAX_CELL = 32_000  # Beyond 32,767 UTF-16 units, Excel spills a cell into new rows.
_GROUP = 256
_TEXTS = ("status", "reason", "stream", "subject", "classification", "priority", "labels", "payload_format")
_HEADINGS = (
    *("record", "status", "reason", "stream", "stream_sequence", "subject", "message_id"),
    *("classification", "priority", "labels", "created_at", "jetstream_at", "stored_at"),
    *("mission_metadata", "payload_format", "payload"),
)
_SIGNS = "=+@\uff1d\uff0b\uff0d\uff20-"
# Where Excel expects semicolons, a cell also begins after each of those and each line end, in spite of our quotes.
_FORMULA = re.compile(rf'\A(?=[\t\r\n])|(?:\A|(?<=[;\r\n]))(?=[\s"]{{0,64}}[{_SIGNS}]|[\s"]{{65}})')
# Excel would drop the zeros, round the digits, or take it for a power of ten.
_FRAGILE_NUMBER = re.compile(r"0[0-9]+|[0-9]{12,}|[0-9]+[eE][0-9]+")
_CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f]")
_PLAIN_IDS = re.compile(r"(?:[A-Za-z][\w.:-]{0,255},)*", re.ASCII)
_MILLISECONDS = [b".%03dZ" % number for number in range(1000)]


@lru_cache(4096)
def _second(seconds: int) -> bytes:
    return format_time(seconds * 10**9, "seconds").removesuffix("Z").encode()


def _times(column: list[int | None]) -> list[bytes]:
    if column.count(column[0]) == len(column) > 1:
        return _times(column[:1]) * len(column)
    return [b"" if at is None else _second(at // 10**9) + _MILLISECONDS[at // 10**6 % 1000] for at in column]


def _unwrapped(payload: Raw) -> str:
    try:
        return str(decode(payload)["payload"])
    except DAMAGED_CONTENT:  # The export fails at its end, and names the damage.
        return bytes(payload).decode(errors="replace")


class Spreadsheet:
    def __init__(self, output: BinaryIO) -> None:
        self._output, self._short_cells = output, Memo(self._cell)
        self.count = 0
        self.cut = 0
        """Cells that were too long."""
        output.write(codecs.BOM_UTF8 + ",".join(_HEADINGS).encode() + b"\r\n")

    def write(self, rows: Rows) -> None:
        for group in in_groups(rows, _GROUP):
            cells = self._cells(Columns(group))
            lines = map(b",".join, zip(*(cells[name] for name in _HEADINGS), strict=True))
            self._output.write(b"\r\n".join([*lines, b""]))
            self.count += len(group)

    def _cells(self, columns: Columns) -> dict[str, list[bytes]]:
        cells = {name: self._texts(columns[name]) for name in _TEXTS}
        cells |= {name: _times(columns[f"{name}_ns"]) for name in ("created_at", "jetstream_at", "stored_at")}
        names = zip(map(str.encode, columns.logs), columns["log_index"], strict=True)
        cells["record"] = [b"%b:%d" % name for name in names]
        cells["stream_sequence"] = [b"%d" % number for number in columns["stream_sequence"]]
        cells["message_id"] = self._ids(columns["message_id"])
        cells["mission_metadata"] = self._json(columns["mission_metadata"])
        cells["payload"] = self._bodies(columns["payload_format"], columns["payload"])
        return cells

    def _cell(self, text: str) -> bytes:
        text = _FORMULA.sub("'", _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text[: _MAX_CELL + 1]))
        if _FRAGILE_NUMBER.fullmatch(text):
            text = f"'{text}"
        if len(units := text.encode("utf-16-le")) > 2 * _MAX_CELL:
            text = units[: 2 * _MAX_CELL].decode("utf-16-le", "ignore") + " [cut]"
            self.cut += 1
        return b'"%b"' % text.encode().replace(b'"', b'""') if text else b""

    def _texts(self, column: list[str | None]) -> list[bytes]:
        """For a column whose values repeat."""
        cells = self._short_cells
        if column.count(first := column[0]) == len(column) and len(first or "") < _MAX_CELL // 4:
            return [cells[first or ""]] * len(column)
        return [cells[text or ""] for text in column]

    def _ids(self, column: list[str | None]) -> list[bytes]:
        joined = ",".join([text or "" for text in column])
        if joined.count(",") == len(column) - 1 and _PLAIN_IDS.fullmatch(joined + ","):
            return joined.encode().split(b",")
        return [self._cell(text) if text else b"" for text in column]

    def _json(self, column: list[Raw | None]) -> list[bytes]:
        """An object or an array is on one line and starts harmlessly, so most need only their quotes doubled."""
        cells = []
        for raw in column:
            text = bytes(raw or b"null")
            if text[0] in b"{[" and len(text) <= _MAX_CELL and b";"[0] not in text:
                cells.append(b'"%b"' % text.replace(b'"', b'""'))
            else:
                cells.append(b"" if text == b"null" else self._cell(text.decode(errors="replace")))
        return cells

    def _bodies(self, formats: list[str | None], payloads: list[Raw | None]) -> list[bytes]:
        """JSON and text are shown as they are, and other bytes in base64."""
        cells = self._json([raw if kind == "json" else None for kind, raw in zip(formats, payloads, strict=True)])
        for at, kind in enumerate(formats):
            if kind in ("text", "bytes", "encrypted"):
                cells[at] = self._cell(_unwrapped(payloads[at] or Raw()))
        return cells
