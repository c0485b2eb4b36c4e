"""What the notices in the logs say of each stream: its generations, how far each is accounted for, and its losses."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import msgspec

from nats_sinks.accounting import generations
from nats_sinks.accounting.generations import SOURCE, WATERMARK, Generation, Mark, Sizes
from nats_sinks.accounting.losses import ACCEPTED, GAP, Loss, ranges_of, split_by_acceptance
from nats_sinks.accounting.stored import Stored
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.reader import Reader
from nats_sinks.store.storage import Span

HEALING, WORKER = "healing", "worker"

_KINDS = (SOURCE, GAP, ACCEPTED, HEALING, WORKER)


def valid_marks(reader: Reader, notices: Iterator[tuple[Ref, Notice]]) -> Iterator[Mark]:
    """Leave out watermarks that vouch for entries which a restore has taken away."""
    for _, notice in notices:
        mark = msgspec.convert(notice.data, Mark)
        if all(reader.sizes.get(log, 0) >= size for log, size in mark.sizes.items()):
            yield mark


class History:
    def __init__(self, reader: Reader) -> None:
        self.generations: list[Generation] = []
        self.gaps: list[Loss] = []
        """As they were entered. Two may overlap, and a message in one may have been stored since."""
        self.acceptances: list[Notice] = []
        self.healings: list[Notice] = []
        self.workers: dict[tuple[str, str], Notice] = {}
        """The last `worker` notice of each log, for each line of generations."""
        self.sizes: Sizes = reader.sizes
        # Workers' clocks differ, so a generation is known before anything that names it.
        for ref, notice in sorted(reader.notices(*_KINDS), key=_sources_first):
            self._take(ref, notice)

    def current(self, reader: Reader, stream: str, consumer: str, filters: list[str]) -> Generation | None:
        """Return the generation that this consumer goes on with, at its last watermark."""
        if generation := generations.current(self.generations, stream, consumer, filters):
            self._find_mark(reader, generation)
        return generation

    def named(self, generation: str) -> Generation:
        return next(each for each in self.generations if each.id == generation)

    def _find_mark(self, reader: Reader, generation: Generation) -> None:
        for log, size in reader.sizes.items():
            notices = reader.notices_backwards(WATERMARK, Span(log, generation.mark.sizes.get(log, 0), size))
            for mark in valid_marks(reader, notices):
                if mark.generation == generation.id:
                    self._take_mark(mark)
                    break

    def catch_up(self, reader: Reader) -> None:
        for log, size in reader.sizes.items():
            if size > self.sizes.get(log, 0):
                for ref, notice in reader.notices(WATERMARK, *_KINDS, within=Span(log, self.sizes.get(log, 0), size)):
                    self._take(ref, notice)
        self.sizes = reader.sizes

    def _take(self, ref: Ref, notice: Notice) -> None:
        if notice.kind == SOURCE:
            generations.add_source(self.generations, notice.data)
        elif notice.kind == WATERMARK:
            self._take_mark(msgspec.convert(notice.data, Mark))
        elif notice.kind == GAP:
            self.gaps.append(self._as_loss(notice))
        elif notice.kind == ACCEPTED:
            self.acceptances.append(notice)
        elif notice.kind == HEALING:
            self.healings.append(notice)
        elif notice.kind == WORKER:
            self.workers[ref.log, generations.line_of(notice.data["generation"])] = notice

    def _take_mark(self, mark: Mark) -> None:
        for generation in self.generations:
            if generation.id == mark.generation and mark.through >= generation.mark.through:
                generation.mark = mark

    def _as_loss(self, notice: Notice) -> Loss:
        data = notice.data
        if "generation" in data:
            generation, after_ns, before_ns = data["generation"], data["after_ns"], data["before_ns"]
        else:  # Version 1.
            of_stream = [each for each in self.generations if each.stream == data["stream"]]
            named = [each for each in of_stream if data["since_ns"] in each.version_1_names]
            generation = named[-1].id if named else data["stream"]
            after_ns, before_ns = min(data["since_ns"], notice.stored_at_ns), notice.stored_at_ns
        return Loss(data["stream"], generation, ranges_of(data), data["exact"], after_ns, before_ns)

    def in_gaps(self, generation: Generation) -> list[Range]:
        return ranges.merge(span for gap in self.gaps if gap.generation == generation.id for span in gap.sequences)

    def unfinished_healing(self, generation: Generation) -> list[Range]:
        """Return what a daemon set out to heal. It may have died before a rejected one's letter was out."""
        ours = (notice.data for notice in self.healings if notice.data["generation"] == generation.id)
        return ranges.without((span for data in ours for span in ranges_of(data)), [(1, generation.mark.through)])

    def losses(self, reader: Reader) -> list[Loss]:
        """Return each recorded loss once, without the messages that were stored after all."""
        found = [loss for generation in self.generations if (loss := unknown_end(generation))]
        by_id = {generation.id: generation for generation in self.generations}
        for name in dict.fromkeys(gap.generation for gap in self.gaps):
            gaps = sorted((gap for gap in self.gaps if gap.generation == name), key=lambda gap: not gap.exact)
            sequences = ranges.merge(span for gap in gaps for span in gap.sequences)
            stored = Stored(reader, by_id[name]).among(sequences) if name in by_id else []
            found += _shared_out(gaps, ranges.without(sequences, stored))
        return found

    def with_acceptance(self, losses: list[Loss]) -> list[Loss]:
        parts = [part for loss in losses for part in split_by_acceptance(loss, self.acceptances)]
        return sorted(parts, key=lambda loss: (loss.before_ns, loss.sequences))


def _sources_first(found: tuple[Ref, Notice]) -> tuple[bool, int]:
    _, notice = found
    number = notice.data.get("generation", "0").rpartition("/")[2] if notice.kind == SOURCE else "0"
    return notice.kind != SOURCE, int(number)


def _shared_out(gaps: list[Loss], lost: list[Range]) -> Iterator[Loss]:
    """Give each lost sequence to the first gap that names it."""
    for gap in gaps:
        start = bisect_left(lost, gap.sequences[0][0], key=itemgetter(1))
        stop = bisect_right(lost, gap.sequences[-1][1], key=itemgetter(0))
        if own := ranges.within(lost[start:stop], gap.sequences):
            lost[start:stop] = ranges.without(lost[start:stop], own)
            yield replace(gap, sequences=own)


def unknown_end(generation: Generation) -> Loss | None:
    """Return the loss that there may have been as this generation replaced the one before."""
    if not (old := generation.first_source.get("replaces")):
        return None
    times = sorted([old["after_ns"], old["before_ns"]])
    return Loss(generation.stream, old["generation"], [], False, times[0], times[1], beyond=old["beyond"])
