"""Which sequences of a stream are in some log, for each generation of the stream: recreating it repeats sequences.

Sequences are kept as bits, so that several workers' interleaved logs take an eighth of a byte a message.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range

_SPAN = 2**16


@dataclass
class _Piece:
    """Rising sequences from one log, all within one span."""

    first_ns: int
    last_ns: int
    first: int
    last: int
    bits: int = 0
    """The lowest stands for `first`."""
    source: dict[str, Any] | None = None


@dataclass
class StreamGeneration:
    last: int = 0
    first_ns: int = 0
    last_ns: int = 0
    sources: list[dict[str, Any]] = field(default_factory=list)
    """The `source` notices of this generation."""
    _bits: dict[int, int] = field(default_factory=dict)

    def present(self) -> list[Range]:
        return ranges.merge(
            (span * _SPAN + run.start(), span * _SPAN + run.end() - 1)
            for span, bits in self._bits.items()
            for run in re.finditer("1+", f"{bits:b}"[::-1])
        )

    def ends_before(self, first: int, first_ns: int) -> bool:
        """Whether a stream whose oldest message is this one must have been made anew."""
        return first <= self.last and first_ns > self.last_ns

    def _take(self, piece: _Piece) -> bool:
        span = piece.first // _SPAN
        if piece.source is not None:
            if self.ends_before(piece.first, piece.first_ns):
                return False
            self.sources.append(piece.source)
            return True
        # Time alone proves nothing, since a new leader's clock can be behind. A repeated sequence does.
        bits = piece.bits << piece.first % _SPAN
        if self._bits.get(span, 0) & bits:
            return False
        self._bits[span] = self._bits.get(span, 0) | bits
        self.last, self.last_ns = max(self.last, piece.last), max(self.last_ns, piece.last_ns)
        return True


class SequenceMap:
    def __init__(self, sources: Iterable[dict[str, Any]] = ()) -> None:
        # A generation may begin at each of these, while one worker's sequences happen to go on rising.
        self._starts_ns = sorted({source["stream_first_at_ns"] for source in sources})
        self._pieces: list[_Piece] = []
        self._open: dict[tuple[str, int], tuple[_Piece, list[int]]] = {}

    def add(self, log: str, sequence: int, at_ns: int) -> None:
        key = log, bisect_right(self._starts_ns, at_ns)
        piece, sequences = self._open.get(key) or (None, [])
        if piece is None or sequence <= piece.last or sequence // _SPAN != piece.first // _SPAN:
            self._close(key)
            piece, sequences = self._open[key] = _Piece(at_ns, at_ns, sequence, sequence), []
        piece.last, piece.last_ns = sequence, at_ns
        sequences.append(sequence)

    def _close(self, key: tuple[str, int]) -> None:
        if key in self._open:
            piece, sequences = self._open.pop(key)
            for first, last in ranges.from_numbers(sequences):
                piece.bits |= (1 << last - first + 1) - 1 << first - piece.first
            self._pieces.append(piece)

    def generations(self, sources: Iterable[dict[str, Any]]) -> list[StreamGeneration]:
        for key in list(self._open):
            self._close(key)
        generations = [StreamGeneration()]
        for piece in sorted([*_as_pieces(sources), *self._pieces], key=lambda piece: piece.first_ns):
            if not generations[-1]._take(piece):
                generations.append(StreamGeneration(first_ns=piece.first_ns))
                generations[-1]._take(piece)
        return generations


def _as_pieces(sources: Iterable[dict[str, Any]]) -> Iterator[_Piece]:
    for source in sources:
        at_ns, first = source["stream_first_at_ns"], source["stream_first"]
        yield _Piece(at_ns, at_ns, first, first, source=source)
