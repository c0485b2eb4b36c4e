"""Which quarantine records a replay has taken the place of."""

from collections.abc import Sequence
from itertools import islice

from nats_sinks.records.record import ANY_REPLAY, Ref
from nats_sinks.store.reader import Reader

_REPLAYS_PER_LOOKUP = 256
"""Reading on through so many replays costs about as much as looking one record up."""


class Superseded:
    """A few records are quickest looked up, and many by reading every replay once.

    Nobody knows ahead how many will be asked about. So each lookup also reads on, until all replays are known.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._replays = reader, reader.find("replay_of", ANY_REPLAY)
        self._known: set[Ref | None] = set()
        self._knows_all = False

    def __contains__(self, ref: Ref) -> bool:
        return bool(self.among([ref]))

    def among(self, refs: Sequence[Ref]) -> set[Ref]:
        if unknown := self._unknown(refs):
            # Twice as far each time, since a lookup reads everything where the index is lost.
            self._read_on(max(_REPLAYS_PER_LOOKUP * len(unknown), len(self._known)))
        if unknown := self._unknown(unknown):
            self._known.update(each.replay_of for _, each in self._reader.find("replay_of", *map(str, unknown)))
        return {ref for ref in refs if ref in self._known}

    def _unknown(self, refs: Sequence[Ref]) -> list[Ref]:
        return [] if self._knows_all else [ref for ref in refs if ref not in self._known]

    def _read_on(self, count: int) -> None:
        sources = [record.replay_of for _, record in islice(self._replays, count)]
        self._known.update(sources)
        self._knows_all = len(sources) < count
