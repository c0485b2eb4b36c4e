"""What `test-database` asks of a sink."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from enum import StrEnum
from typing import NamedTuple

FEWEST_MESSAGES = 200


class Result(StrEnum):
    PASS = "pass"
    FAIL = "FAIL"
    NOT_CHECKED = "not checked"


class Check(NamedTuple):
    name: str
    result: Result
    detail: str


class Trial(ABC):
    @abstractmethod
    def describe(self) -> str:
        """The database and the scratch tables, with no secret in it."""

    @abstractmethod
    def run(self) -> Generator[Check]:
        """Yield each check once it is done. However this ends, it drops what it made."""
