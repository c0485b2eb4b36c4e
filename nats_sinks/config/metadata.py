"""Config for reading markings and mission metadata."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from nats_sinks.config.base import ConfigPath, Section, SubjectPattern


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[!-9;-~]+", text):
        raise ValueError("must be a header name, with no spaces or colons")
    return text


HeaderName = Annotated[str, AfterValidator(_header_name)]
Marking = Annotated[str, AfterValidator(str.strip)]
Labels = Annotated[list[str], BeforeValidator(lambda value: value.split(";") if isinstance(value, str) else value)]


_USUAL_ORDER = ("UNCLASSIFIED", "RESTRICTED", "CONFIDENTIAL", "SECRET", "TOP SECRET")


def _each_once(markings: list[str]) -> list[str]:
    if len({marking.casefold() for marking in markings if marking}) < len(markings):
        raise ValueError("has a marking twice, or an empty one. Give each once, the lowest first")
    return markings


class PriorityConfig(Section):
    header: HeaderName = "Nats-Sinks-Priority"
    default: Marking | None = None


class ClassificationConfig(Section):
    header: HeaderName = "Nats-Sinks-Classification"
    default: Marking | None = None
    order: Annotated[list[Marking], AfterValidator(_each_once)] = Field(default_factory=lambda: list(_USUAL_ORDER))
    """From the lowest to the highest, in any letter case. Reports name the highest that they cover."""


class LabelsConfig(Section):
    header: HeaderName = "Nats-Sinks-Labels"
    default: Labels | None = None


class MarkingRule(Section):
    subject: SubjectPattern
    priority: Marking | None = None
    classification: Marking | None = None
    labels: Labels | None = None


class MessageMetadataConfig(Section):
    """A marking comes from its header, else the first rule that sets it, else the default."""

    priority: PriorityConfig = Field(default_factory=PriorityConfig)
    classification: ClassificationConfig = Field(default_factory=ClassificationConfig)
    labels: LabelsConfig = Field(default_factory=LabelsConfig)
    rules: list[MarkingRule] = Field(default_factory=list)


class MissionRule(Section):
    subject: SubjectPattern
    metadata: dict[str, Any] | None


class MissionMetadataConfig(Section):
    enabled: bool = True
    header: HeaderName = "Nats-Sinks-Mission-Metadata"
    default: dict[str, Any] | None = None
    """For a message with no header and no matching rule."""
    rules: list[MissionRule] = Field(default_factory=list)
    max_bytes: int = Field(default=8192, ge=2, le=2**20)
    allowed_profiles: list[str] = Field(default_factory=list)
    """If set, a message that names any other profile is quarantined."""
    profile_dirs: list[ConfigPath] = Field(default_factory=list)
    """Directories of your own profiles."""
