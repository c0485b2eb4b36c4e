"""The config's `sink` section for databases."""

import re
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, SecretStr, field_validator

from nats_sinks.config.base import ConfigPath
from nats_sinks.config.model import SinkOptions

# Names go into SQL unquoted. The longest suffix must still fit PostgreSQL's 63 bytes.
_NAME = r"[A-Za-z][A-Za-z0-9_]{0,53}"


def _table(text: str) -> str:
    if not re.fullmatch(rf"({_NAME}\.)?{_NAME}", text):
        raise ValueError(
            "must be TABLE or SCHEMA.TABLE, without quotes: up to 54 letters, digits and underscores, a letter first"
        )
    return text.upper()


class SqlOptions(SinkOptions):
    # Rows take several times the memory of lines, and larger batches of them are no faster.
    delivery_defaults: ClassVar[dict[str, int]] = {"batch_size": 2048}

    password: SecretStr | None = None
    password_env: str | None = None
    password_file: ConfigPath | None = None
    table: Annotated[str, AfterValidator(_table)] = "NATS_SINK_EVENTS"
    """One row a message. Three more tables take this name with a suffix."""
    auto_create: bool = False
    """Make the tables on the first run. Otherwise give a DBA the output of `nats-sink ddl`."""
    partition_days: int | None = Field(default=None, ge=1, le=3660)
    """Make new tables with a partition for each so many days of JetStream time."""
    timeout_seconds: float = Field(default=30, gt=0, le=3600)
    """The deadline on every call to the database."""

    @classmethod
    def reserved_among(cls, names: list[str]) -> set[str]:
        """Return those parts of a table's name that this database would read as keywords."""
        return set()

    @field_validator("table")
    @classmethod
    def _refuse_reserved_words(cls, table: str) -> str:
        if reserved := cls.reserved_among(table.split(".")):
            raise ValueError(f"has {min(reserved)}, which is a reserved word in this database; choose another name")
        return table
