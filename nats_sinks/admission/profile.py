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
from nats_sinks.records.fieldpath import FieldPath, Fields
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
_path = cache(FieldPath)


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
        self._rules = [(rule, _test_for(rule, schema)) for rule in declared.rules]
        self.lineage = [(field, _path(text)) for field, text in declared.lineage.items()]
        self._named_keys = frozenset(_keys_named_in(schema))
        self._identity_in_body = _mentions_body(declared.identity)
        self._series_in_body = _mentions_body(declared.model_dump(include={"series"}))
        uses = (
            declared.model_dump(include={"lineage", "identity", "series", "artifact", "body_sha256"}),
            *((rule.field, rule.other) for rule in declared.rules),
        )
        self._reads_body = self._body is not None or _mentions_body(uses)
        self.declares_more = self._reads_body or bool(
            declared.model_fields_set - {"name", "version", "embedded_as", "shown", "example"}
        )
        """Whether `apply` does more than `is_valid`."""

    def apply(self, findings: Findings, metadata: dict[str, Any], where: str = "metadata") -> None:
        """Raises Rejection, which names the profile, the field's path and the rule, and never a value."""
        declared = self.declared
        self._require_valid(self._metadata, metadata, where)
        fields = findings.fields(metadata, with_body=self._reads_body)
        if self._body:
            if findings.body is None:
                raise self._invalid(f"the body {findings.body_fault}")
            self._require_valid(self._body, findings.body, "body")
        self._draw_lineage(findings, fields, where)
        if declared.body_sha256 and (given := _path(declared.body_sha256).first(fields)) is not None:  # noqa: SIM102
            if _hex_digest(given) != sha256(findings.envelope.delivery.body).hexdigest():
                raise self._invalid(f"{_placed(declared.body_sha256, where)} breaks the rule `body_sha256`")
        for rule, holds in self._rules:
            if holds(fields):
                if rule.action == "quarantine":
                    raise self._invalid(f"{_placed(rule.field, where)} breaks the rule `{rule.name}`")
                findings.envelope.flag(rule.name)
        if declared.identity and all(parts := [_path(text).all(fields) for text in declared.identity]):
            findings.identities.append((["profile", declared.name, *parts], self._identity_in_body))
        # A record has one series and one artifact. The profile that it names comes before embedded ones.
        if declared.series and findings.series is None:
            findings.series = _series(declared.name, declared.series, fields)
            findings.series_in_body = self._series_in_body
        if findings.artifact is None:
            self._draw_artifact(findings, fields, where)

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

    def _draw_lineage(self, findings: Findings, fields: Fields, where: str) -> None:
        for field, path in self.lineage:
            values = path.all(fields)
            if len(values) > 1 or (values and type(values[0]) is not str):
                values = as_ids(values)
                if len(values) > MAX_LINEAGE_VALUES:
                    raise self._invalid(f"{_placed(path.text, where)} has more than {MAX_LINEAGE_VALUES} values")
            for value in values:
                if value:
                    findings.lineage.append((field, value, path.in_body))

    def _draw_artifact(self, findings: Findings, fields: Fields, where: str) -> None:
        paths = self.declared.artifact
        if paths is None or (given := _path(paths.digest).first(fields)) is None:
            return
        if (digest := _hex_digest(given)) is None:
            raise self._invalid(f"{_placed(paths.digest, where)} is not a SHA-256 digest")
        name = as_id(_path(paths.name).first(fields)) or f"sha256:{digest}"
        findings.artifact = Artifact(name, digest, _integer(paths.size, fields))


def _mentions_body(paths: Any) -> bool:
    if isinstance(paths, str):
        return _path(paths).in_body
    return any(map(_mentions_body, paths.values() if isinstance(paths, dict) else paths or ()))


def _placed(path: str, where: str) -> str:
    """The path as the publisher sees it, which differs if the profile is embedded."""
    return where + path.removeprefix("metadata") if path.startswith("metadata") else path


def _test_for(rule: Rule, schema: dict[str, Any]) -> Callable[[Fields], bool]:
    path = _path(rule.field)
    if rule.op == "fails":
        is_valid = _part_validator(schema, {"$ref": rule.value}).is_valid
        return lambda fields: not all(map(is_valid, path.all(fields)))

    def holds(fields: Fields) -> bool:
        for left in path.all(fields):
            if _compare(left, rule.op, _path(rule.other).first(fields) if rule.other else rule.value):
                return True
        return False

    return holds


def _compare(left: object, op: str, right: object) -> bool:
    """An absent field, or one of another type, breaks no rule: that is the schema's business."""
    if (one := as_number(left)) is not None and (other := as_number(right)) is not None:
        return _OPERATORS[op](one, other)
    return op in ("==", "!=") and type(left) is type(right) and _OPERATORS[op](left, right)


def _integer(text: str | None, fields: Fields, scale: int = 1) -> int | None:
    number = as_number(_path(text).first(fields)) if text else None
    return None if number is None or not -(10**25) < number < 10**25 else int(number * scale)


def _series(profile: str, paths: SeriesPaths, fields: Fields) -> Series | None:
    producer = [as_id(_path(text).first(fields)) for text in paths.producer]
    if None in producer:
        return None
    first, at_ns = _integer(paths.first, fields), _integer(paths.time, fields, 10**9)
    last = _integer(paths.last, fields)
    return Series(
        profile,
        tuple(map(str, producer)),
        as_id(_path(paths.boot).first(fields)) if paths.boot else None,
        first,
        first if last is None else last,
        at_ns if at_ns is not None and abs(at_ns) < 2**63 else None,
        _integer(paths.interval_seconds, fields, 10**9),
    )
