"""Config for more sources than one, and for sharing messages out among stores."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from nats_sinks.config.base import Section, SubjectPattern
from nats_sinks.config.transport import ConsumerConfig, Name, Rate

DEFAULT_STORE = "default"
"""The name of `[sink]`."""


def checked_name(text: str) -> str:
    """Names become parts of paths and labels of metrics."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", text) or text == DEFAULT_STORE:
        raise ValueError("must be up to 40 small letters, digits, `_` and `-`, a letter first, and not `default`")
    return text


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


OwnName = Annotated[str, AfterValidator(checked_name)]
_Value = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Values = Annotated[list[_Value], Field(min_length=1), BeforeValidator(_as_list)]


class SourceConfig(ConsumerConfig):
    """Keys of `consumer_management` that it does not set are taken from there, but for the filters."""

    stream: Name
    consumer: Name
    subject: SubjectPattern | None = None
    """The consumer's filter. Without it, the whole stream."""
    max_messages_per_second: Rate | None = None
    """Pull no faster than this. Nothing is dropped."""


class Route(Section):
    """A message matches if it has one of the values of every key. A missing or ambiguous marking matches."""

    store: str
    subject: Annotated[list[SubjectPattern], Field(min_length=1), BeforeValidator(_as_list)] | None = None
    classification: _Values | None = None
    """In any letter case."""
    tenant: _Values | None = None
    region: _Values | None = None

    @model_validator(mode="after")
    def _tests_something(self) -> Self:
        if not (self.subject or self.classification or self.tenant or self.region):
            raise ValueError("set subject, classification, tenant or region. What no route takes goes to `sink`")
        return self
