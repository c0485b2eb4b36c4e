"""Finds a message's lineage ids in its metadata."""

from typing import Any

ID_FIELDS = ("mission_id", "correlation_id", "causation_id", "tasking_id", "track_id", "event_id", "trace_id")
BUILT_IN_FIELDS = (*ID_FIELDS, "source_system", "tenant", "region")
"""Drawn from the metadata under any profile, or none."""
ARTIFACT_FIELD = "artifact_sha256"
FIXED_FIELDS = ("message_id", "subject", ARTIFACT_FIELD)
"""Every record has these as it was stored, whatever the profiles say later."""
MAX_LINEAGE_VALUES = 10_000

_BUILT_IN_FIELDS = frozenset(BUILT_IN_FIELDS)


def as_ids(values: list[Any]) -> list[str]:
    """Return the distinct strings and integers among these values and in their lists, as text."""
    items = (item for value in values for item in (value if type(value) is list else [value]))
    return list(dict.fromkeys(str(item) for item in items if type(item) in (str, int)))


def ids_in(metadata: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each built-in field and value: at the top of the metadata, under `correlation`, or under `source`."""
    ids = _ids_at(metadata)
    if type(correlation := metadata.get("correlation")) is dict:
        ids += _ids_at(correlation)
    if type(source := metadata.get("source")) is dict:
        ids += [pair for pair in _ids_at(source) if pair[0] == "source_system"]
    return ids


def single_ids(metadata: dict[str, Any] | None) -> dict[str, str] | None:
    """Return what `ids_in` does, in a third of the time, for the usual metadata: one string a field. Else None."""
    if metadata is None:
        return {}
    if "correlation" in metadata:
        return None
    ids = {}
    for field in metadata:
        if field in _BUILT_IN_FIELDS:
            if type(value := metadata[field]) is not str:
                return None
            ids[field] = value
    if type(source := metadata.get("source")) is dict and "source_system" in source:
        if type(value := source["source_system"]) is not str or "source_system" in ids:
            return None
        ids["source_system"] = value
    return ids


def _ids_at(fields: dict[str, Any]) -> list[tuple[str, str]]:
    ids = []
    for field in fields:
        if field in _BUILT_IN_FIELDS:
            if type(value := fields[field]) is str:
                ids.append((field, value))
            else:
                ids += [(field, each) for each in as_ids([value])[:MAX_LINEAGE_VALUES]]
    return ids
