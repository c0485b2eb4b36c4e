"""The `x-custody` block of a profile: all that it declares beyond its schema."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictInt, StringConstraints, model_validator

from nats_sinks.admission.findings import as_number
from nats_sinks.admission.lineage import ID_FIELDS
from nats_sinks.config.base import PathToField, Section

BLOCK = "x-custody"
_RESERVED = ("subject", "message_id", "replay_of", "quarantine")


def _not_reserved(name: str) -> str:
    if name in _RESERVED:
        raise ValueError("is a name that every record has. Choose another")
    return name


def _version(version: int | str) -> int | str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}", str(version)):
        raise ValueError('must be a whole number, or text such as "1.2"')
    return version


Word = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")]


class TraceEdge(Section):
    """For `trace`: this record's `field` names the records whose `to` has the same value."""

    field: Word
    to: Word = "message_id"
    profile: str | None = None
    """Only records of this profile are meant."""
    relation: Word = "input"


class SeriesPaths(Section):
    producer: list[PathToField] = Field(min_length=1)
    boot: PathToField | None = None
    first: PathToField | None = None
    last: PathToField | None = None
    time: PathToField | None = None
    interval_seconds: PathToField | None = None


class Rule(Section):
    """If `field` `op` `value` (or the field `other`) holds, set a flag or quarantine."""

    name: Word
    field: PathToField
    op: Literal["<", "<=", "==", "!=", ">=", ">", "fails"]
    """`fails`: the field does not match the schema that `value` points to, such as `#/$defs/complete`."""
    value: bool | int | float | str | None = None
    other: PathToField | None = None
    action: Literal["flag", "quarantine"] = "flag"

    @model_validator(mode="after")
    def _one_operand(self) -> Self:
        if (self.value is None) == (self.other is None):
            raise ValueError("set either value or other")
        if self.op == "fails" and not (isinstance(self.value, str) and self.value.startswith("#/")):
            raise ValueError("with `fails`, value must point to a schema, such as #/$defs/complete")
        if self.op[0] in "<>" and self.other is None and as_number(self.value) is None:
            raise ValueError(f"with `{self.op}`, value must be a number or a time. To name a field, use other")
        if self.other and "*" in self.other.split("."):
            raise ValueError("other must name one value, with no *")
        return self


class ArtifactPaths(Section):
    name: PathToField
    digest: PathToField
    size: PathToField | None = None


class Declaration(Section):
    name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$")]
    version: Annotated[StrictInt | str, AfterValidator(_version)]
    embedded_as: Annotated[str, StringConstraints(min_length=1)] | None = None
    """An object under this key of any mission metadata is checked against this profile too."""
    body: dict[str, Any] | None = None
    """A JSON Schema for the body. It can refer to the file's `$defs`."""
    body_sha256: PathToField | None = None
    """A field that, if present, must be the body's digest."""
    lineage: dict[Annotated[Word, AfterValidator(_not_reserved)], PathToField] = Field(default_factory=dict)
    links: list[TraceEdge] = Field(default_factory=list)
    shown: dict[Word, PathToField] = Field(default_factory=dict)
    """What `trace` prints of the metadata, by label."""
    identity: list[PathToField] = Field(default_factory=list)
    series: SeriesPaths | None = None
    rules: list[Rule] = Field(default_factory=list)
    artifact: ArtifactPaths | None = None
    example: dict[Literal["metadata", "body"], Any] = Field(default_factory=dict)
    """A valid event, which `synth` varies."""

    @model_validator(mode="after")
    def _links_start_at_lineage(self) -> Self:
        for link in self.links:
            if link.field not in (*self.lineage, *ID_FIELDS, "message_id", "subject"):
                raise ValueError(f"a link starts at `{link.field}`, which is no lineage field. Add it to lineage")
        return self
