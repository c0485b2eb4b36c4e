"""The messages of a selection, as they were published."""

from collections import Counter
from collections.abc import Iterator

from nats_sinks.admission.encryption import Keyring
from nats_sinks.audit.search import Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.config.model import Config
from nats_sinks.records.envelope import Delivery


class StoredMessages:
    """It can be read again. The counts are those of the last reading."""

    def __init__(self, config: Config, search: Search, selection: Selection) -> None:
        self._keyring, self._search, self._selection = Keyring(config.encryption), search, selection
        self.counts_by_log: Counter[str] = Counter()
        self.statuses: Counter[str] = Counter()
        self.decrypted = 0
        self.excluded = 0
        """Records whose content only the DLQ has."""

    def __iter__(self) -> Iterator[Delivery]:
        self.counts_by_log, self.statuses, self.decrypted, self.excluded = Counter(), Counter(), 0, 0
        for ref, record in records_of(self._search.select(self._selection)):
            if record.payload_format == "excluded":
                self.excluded += 1
                continue
            self.counts_by_log[ref.log] += 1
            self.statuses[record.status] += 1
            if record.payload_format == "encrypted":
                self.decrypted += 1
            yield self._keyring.plain_delivery(record)
        self._search.reader.finish()
        self._search.require_complete()
