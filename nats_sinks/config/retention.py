"""Config for how long records are kept."""

from functools import cached_property
from typing import Annotated

from pydantic import AfterValidator, Field

from nats_sinks.common.times import parse_duration
from nats_sinks.config.base import Section, SubjectPattern
from nats_sinks.config.metadata import Marking

_FOR_EVER = "forever"


def _keep(text: str) -> str:
    if text.replace(" ", "").lower() == _FOR_EVER:
        return _FOR_EVER
    parse_duration(text)
    return text.strip()


Keep = Annotated[str, AfterValidator(_keep)]


def keep_ns(keep: str) -> float:
    return float("inf") if keep == _FOR_EVER else parse_duration(keep)


class RetentionRule(Section):
    subject: SubjectPattern = ">"
    classification: Annotated[Marking, Field(min_length=1)] | None = None
    keep: Keep
    """From the time of storing: such as `30s`, `90d`, `6mo`, `7y` or `forever`."""

    @cached_property
    def keep_ns(self) -> float:
        return keep_ns(self.keep)

    def describe(self) -> str:
        return f"{self.subject}{f', {self.classification}' if self.classification else ''}: keep {self.keep}"


class RetentionConfig(Section):
    rules: list[RetentionRule] = Field(default_factory=list)
    """Of the rules that match a record, the one that keeps it longest wins. With none it is kept for ever."""
