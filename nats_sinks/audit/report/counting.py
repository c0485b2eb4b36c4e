"""Counts all that the report says of the messages, while `verify` reads them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from nats_sinks.audit.coverage import Census, Messages, Tally
from nats_sinks.audit.report.history import History
from nats_sinks.audit.report.markings import Markings
from nats_sinks.audit.retention.plan import Fate, Judge
from nats_sinks.audit.search import DAMAGED_CONTENT, Progress
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Entry, Record


@dataclass
class Part:
    tally: Tally = field(default_factory=Tally)
    history: History = field(default_factory=History)
    classifications: Counter[str | None] = field(default_factory=Counter)
    overdue: int = 0
    has_failed: bool = False


class MessageCounts:
    def __init__(self, config: Config, census: Census, judges: Mapping[str, Judge]) -> None:
        """`judges` are by log."""
        self._config, self.census, self._judges = config, census, judges
        self.history, self.markings, self.overdue = History(), Markings(config), 0
        self.must_read_again = False

    def new_part(self) -> Part:
        return Part(has_failed=self.must_read_again)

    def add(self, part: Part, log: str, entries: list[Entry]) -> None:
        try:
            if not part.has_failed:
                self._count(part, log, self.census.messages_among(log, entries))
        except (CustodyError, *DAMAGED_CONTENT):  # `verify` must go on. `read_again` will meet this too.
            part.has_failed = True

    def take(self, part: Part) -> None:
        # `verify` reads one log after another, and a producer's messages are judged in the order of storing.
        if part.has_failed or (part.tally.series and len(self.census.sizes) > 1):
            self.must_read_again = True
        if not self.must_read_again:
            self._take(part)

    def read_again(self, progress: Progress) -> None:
        self.history, self.markings, self.overdue = History(), Markings(self._config), 0
        for log, messages in self.census.read(progress):
            self._count(part := Part(), log, messages)
            self._take(part)

    def _count(self, part: Part, log: str, messages: Messages) -> None:
        self.census.count(part.tally, log, messages)
        part.history.add(messages)
        records = [each for each in messages if type(each) is Record]
        part.classifications.update([each.classification for each in records])
        if judge := self._judges.get(log):
            part.overdue += sum(judge.by_rules(log, each).fate is Fate.ERASE for each in records)

    def _take(self, part: Part) -> None:
        self.census.take(part.tally)
        self.history.take(part.history)
        for classification, count in part.classifications.items():
            self.markings.add(classification, count)
        self.overdue += part.overdue
