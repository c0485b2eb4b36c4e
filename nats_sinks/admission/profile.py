"""One profile, compiled: its schemas, and what its declaration draws from a message."""

import operator
import re
from collections.abc import Callable, Iterator
from functools import cache
from hashlib import sha256
from typing import Any

import jsonschema_rs

from nats_sinks.admission.declaration import Declaration, Rule, SeriesPaths
from nats_sinks.admission.findings import Findings, as_id, as_number
from nats_sinks.admission.lineage import MAX_LINEAGE_VALUES, as_ids
from nats_sinks.errors import Rejection
from nats_sinks.records.fieldpath import FieldPath, FieldReader, each_of
from nats_sinks.records.record import Artifact, Series

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_SHA256 = re.compile(r"(?:sha256:)?([0-9a-f]{64})", re.IGNORECASE)
_KINDS = jsonschema_rs.ValidationErrorKind
_MAX_NUMBER = 10**25
_path = cache(FieldPath)

Values = list[Any]
"""What a profile's FieldReader has read of a message."""


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError("a $ref may point only into its own file")


def _validator(schema: dict[str, Any]) -> Any:
    return jsonschema_rs.validator_for(schema, retriever=_refuse_to_fetch)


def _part_validator(schema: dict[str, Any], part: dict[str, Any]) -> Any:
    """For a schema in the declaration, which shares the file's dialect and definitions."""
    merged = {key: schema[key] for key in ("$schema", "$id") if key in schema} | part
    for key in ("$defs", "definitions"):
        if key in schema:
            merged[key] = schema[key] | part.get(key, {})
    return _validator(merged)


def _keys_named_in(schema: object) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from schema["properties"]
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _keys_named_in(child)


def _hex_digest(value: object) -> str | None:
    digest = _SHA256.fullmatch(value) if isinstance(value, str) else None
    return digest[1].lower() if digest else None


class Profile:
    def __init__(self, schema: dict[str, Any], declared: Declaration) -> None:
        """Raises ValueError if a schema is not valid."""
        self.declared = declared
        self.label = f"{declared.name} {declared.version}"
        self._metadata = _validator(schema)
        self.is_valid = self._metadata.is_valid
        self._body = None if declared.body is None else _part_validator(schema, declared.body)
        self._reader = reader = FieldReader()
        self._rules = [(rule, _test_for(rule, schema, reader)) for rule in declared.rules]
        self.lineage = [(field, _path(text)) for field, text in declared.lineage.items()]
        self._lineage = [(field, reader.all(path.text), path) for field, path in self.lineage]
        self._identity = list(map(reader.all, declared.identity))
        self._series = _series_for(declared.name, declared.series, reader) if declared.series else None
        self._body_sha256 = reader.first(declared.body_sha256)
        paths = declared.artifact
        self._artifact = list(map(reader.first, (paths.digest, paths.name, paths.size))) if paths else []
        self._named_keys = frozenset(_keys_named_in(schema))
        self._identity_in_body = any(path.in_body for path in _paths_in(declared.identity))
        self._series_in_body = any(path.in_body for path in _paths_in(declared.model_dump(include={"series"})))
        uses = (
            declared.model_dump(include={"lineage", "identity", "series", "artifact", "body_sha256"}),
            *((rule.field, rule.other) for rule in declared.rules),
        )
        self._reads_body = self._body is not None or any(path.in_body for path in _paths_in(uses))
        self._reads_time = any(path.text == "created_at" for path in _paths_in(uses))
        self.declares_more = self._reads_body or bool(
            declared.model_fields_set - {"name", "version", "embedded_as", "shown", "example"}
        )
        """Whether `apply` does more than `is_valid`."""

    def apply(self, findings: Findings, metadata: dict[str, Any], where: str = "metadata") -> None:
        """Raises Rejection, which names the profile, the field's path and the rule, and never a value."""
        declared = self.declared
        self._require_valid(self._metadata, metadata, where)
        fields = findings.fields(metadata, with_body=self._reads_body, with_time=self._reads_time)
        if self._body:
            if fields["body"] is None:
                raise self._invalid(f"the body {findings.body_fault}")
            self._require_valid(self._body, fields["body"], "body")
        values = self._reader.read(fields)
        self._draw_lineage(findings, values, where)
        if (given := values[self._body_sha256]) is not None and declared.body_sha256:  # noqa: SIM102
            if _hex_digest(given) != sha256(findings.envelope.delivery.body).hexdigest():
                raise self._invalid(f"{_placed(declared.body_sha256, where)} breaks the rule `body_sha256`")
        for rule, holds in self._rules:
            if holds(values):
                if rule.action == "quarantine":
                    raise self._invalid(f"{_placed(rule.field, where)} breaks the rule `{rule.name}`")
                findings.envelope.flag(rule.name)
        if self._identity and all(parts := [[*each_of(values[each])] for each in self._identity]):
            findings.identities.append((["profile", declared.name, *parts], self._identity_in_body))
        # A record has one series and one artifact. The profile that it names comes before embedded ones.
        if self._series and findings.series is None:
            findings.series = self._series(values)
            findings.series_in_body = self._series_in_body
        if self._artifact and findings.artifact is None:
            self._draw_artifact(findings, values, where)

    def _invalid(self, what: str) -> Rejection:
        return Rejection("profile_invalid", f"{self.label}: {what}")

    def _require_valid(self, validator: Any, value: object, where: str) -> None:
        try:
            # Stops at the first fault: a large body can have a million.
            validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            steps = [where, *self._without_own_keys(error.instance_path, value)]
            if isinstance(error.kind, _KINDS.Required):
                steps.append(error.kind.property)
            keywords = (step for step in reversed(error.schema_path) if isinstance(step, str))
            rule = "false" if isinstance(error.kind, _KINDS.FalseSchema) else next(keywords, "false")
            raise self._invalid(f"{'.'.join(steps)} breaks the rule `{rule}`") from None

    def _without_own_keys(self, steps: list[str | int], value: object) -> Iterator[str]:
        """A key that the schema does not name is the publisher's own text, even if it looks like an index."""
        for step in steps:
            if isinstance(value, list) and isinstance(step, int) and step < len(value):
                yield str(step)
                value = value[step]
            else:
                yield str(step) if str(step) in self._named_keys else "*"
                value = value.get(str(step)) if isinstance(value, dict) else None

    def _draw_lineage(self, findings: Findings, values: Values, where: str) -> None:
        for field, position, path in self._lineage:
            if type(found := values[position]) is str:
                if found:
                    findings.lineage.append((field, found, path.in_body))
            elif found is not None:
                ids = as_ids(list(each_of(found)))
                if len(ids) > MAX_LINEAGE_VALUES:
                    raise self._invalid(f"{_placed(path.text, where)} has more than {MAX_LINEAGE_VALUES} values")
                findings.lineage += [(field, value, path.in_body) for value in ids if value]

    def _draw_artifact(self, findings: Findings, values: Values, where: str) -> None:
        paths, (given, name, size) = self.declared.artifact, map(values.__getitem__, self._artifact)
        if paths is None or given is None:
            return
        if (digest := _hex_digest(given)) is None:
            raise self._invalid(f"{_placed(paths.digest, where)} is not a SHA-256 digest")
        findings.artifact = Artifact(as_id(name) or f"sha256:{digest}", digest, _integer(size))


def _paths_in(declared: Any) -> Iterator[FieldPath]:
    if isinstance(declared, str):
        yield _path(declared)
    else:
        for part in declared.values() if isinstance(declared, dict) else declared or ():
            yield from _paths_in(part)


def _placed(path: str, where: str) -> str:
    """The path as the publisher sees it, which differs if the profile is embedded."""
    return where + path.removeprefix("metadata") if path.startswith("metadata") else path


def _test_for(rule: Rule, schema: dict[str, Any], reader: FieldReader) -> Callable[[Values], bool]:
    field = reader.all(rule.field)
    if rule.op == "fails":
        is_valid = _part_validator(schema, {"$ref": rule.value}).is_valid
        return lambda values: not all(map(is_valid, each_of(values[field])))
    other = reader.first(rule.other) if rule.other else 0
    compare, is_equality = _OPERATORS[rule.op], rule.op in ("==", "!=")
    constant, constant_number = rule.value, as_number(rule.value)

    def holds(values: Values) -> bool:
        """An absent field, or one of another type, breaks no rule: that is the schema's business."""
        for left in each_of(values[field]):
            right = values[other] if other else constant
            if type(left) is float is type(right):  # They are in the same order as their digits.
                is_true = compare(left, right)
            elif (one := as_number(left)) is None or (two := as_number(right) if other else constant_number) is None:
                is_true = is_equality and type(left) is type(right) and compare(left, right)
            else:
                is_true = compare(one, two)
            if is_true:
                return True
        return False

    return holds


def _integer(value: object, scale: int = 1) -> int | None:
    number = None if value is None else as_number(value)
    return None if number is None or not -_MAX_NUMBER < number < _MAX_NUMBER else int(number * scale)


def _series_for(profile: str, paths: SeriesPaths, reader: FieldReader) -> Callable[[Values], Series | None]:
    producers = list(map(reader.first, paths.producer))
    texts = paths.boot, paths.first, paths.last, paths.time, paths.interval_seconds
    parts = operator.itemgetter(*map(reader.first, texts))

    def series(values: Values) -> Series | None:
        producer: tuple[Any, ...] = tuple([as_id(values[each]) for each in producers])
        if None in producer:
            return None
        boot, first, last, time, interval = parts(values)
        first, last, at_ns = _integer(first), _integer(last), _integer(time, 10**9)
        return Series(
            profile,
            producer,
            as_id(boot),
            first,
            first if last is None else last,
            at_ns if at_ns is not None and abs(at_ns) < 2**63 else None,
            _integer(interval, 10**9),
        )

    return series
