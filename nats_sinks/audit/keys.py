"""What a reader needs for encrypted records: finding them by a value from the body, and opening them."""

import logging
from functools import cached_property
from typing import TYPE_CHECKING

from nats_sinks.config.model import Config
from nats_sinks.records.record import Record
from nats_sinks.store.contract import Store
from nats_sinks.store.digest_key import is_stores_key, read_digest_key

if TYPE_CHECKING:
    from nats_sinks.admission.encryption import Keyring

logger = logging.getLogger(__name__)


class ReaderKeys:
    """Loads nothing until an encrypted record needs it."""

    def __init__(self, config: Config, *, decrypt: bool = False) -> None:
        self._config, self.decrypt = config, decrypt

    @cached_property
    def _keyring(self) -> "Keyring":
        from nats_sinks.admission.encryption import Keyring

        return Keyring(self._config.encryption)

    @cached_property
    def _digest_key(self) -> bytes | None:
        return read_digest_key(self._config)

    def readable(self, record: Record) -> Record:
        return self._keyring.decrypted(record) if self.decrypt and record.payload_format == "encrypted" else record

    def spellings(self, value: str) -> list[str]:
        """The value, and what stands for it in the index if it came from an encrypted body."""
        if self._digest_key is None:
            return [value]
        from nats_sinks.admission.encryption import blind_value

        return [value, blind_value(self._digest_key, value)]

    def warn_if_blind(self, store: Store) -> None:
        if is_stores_key(store, self._digest_key) is False:
            logger.warning("Without this store's digest key, values from encrypted bodies are not found.")
