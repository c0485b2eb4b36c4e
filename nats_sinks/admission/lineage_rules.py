"""Where each lineage field comes from under the present profiles, for any message, valid or not."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from nats_sinks.admission.contents import Contents
from nats_sinks.admission.context import EVENT_IDS
from nats_sinks.admission.lineage import BUILT_IN_FIELDS, FIXED_FIELDS, MAX_LINEAGE_VALUES, as_ids, ids_in
from nats_sinks.admission.profiles import Profiles
from nats_sinks.common.strictjson import encode
from nats_sinks.config.metadata import MissionMetadataConfig
from nats_sinks.records.fieldpath import FieldPath

# Raise it whenever the same message and profiles give other values, so that older indexes are not relied on.
_VERSION = 2
_IN_EVENTS = {field: FieldPath(f"body.{name}") for name, field in EVENT_IDS.items()}


class Source(NamedTuple):
    """One place where a message may have a field."""

    field: str
    path: FieldPath
    metadata: Any
    """The part of the metadata that the path's profile is for."""

    def values(self, contents: Contents) -> list[str]:
        found = self.path.all(contents.fields(self.metadata, with_body=self.path.in_body))
        return [value for value in as_ids(found)[:MAX_LINEAGE_VALUES] if value]


class LineageRules:
    def __init__(self, config: MissionMetadataConfig, profiles: Profiles | None = None) -> None:
        self._config, self.profiles = config, profiles or Profiles(config)
        declared = {field for profile in self.profiles.all for field in profile.declared.lineage}
        self.fields = list(dict.fromkeys([*BUILT_IN_FIELDS, *FIXED_FIELDS, *sorted(declared)]))

    def sources(self, contents: Contents, field: str | None = None) -> Iterator[Source]:
        """Yield what the profiles declare for a message. Under an unknown version, every known one counts."""
        if field in (None, *_IN_EVENTS) and contents.is_cloud_event:
            yield from (Source(name, path, None) for name, path in _IN_EVENTS.items() if field in (None, name))
        for metadata in contents.metadata:
            applied = [(profile, part) for profile, part, _ in self.profiles.applying_to(metadata)]
            if self.profiles.named_by(metadata) is None:
                applied += [(profile, metadata) for profile in self.profiles.versions_of(metadata.get("profile"))]
            for profile, part in applied:
                yield from (Source(name, path, part) for name, path in profile.lineage if field in (None, name))

    def draw(self, contents: Contents) -> list[tuple[str, str, bool]]:
        """Return each field and value that the metadata and its profiles give, and whether it is from the body."""
        found = [(field, value, False) for metadata in contents.metadata for field, value in ids_in(metadata)]
        for source in self.sources(contents):
            found += [(source.field, value, source.path.in_body) for value in source.values(contents)]
        return list(dict.fromkeys(found))

    def names_absent_profile(self, contents: Contents) -> bool:
        names = (metadata.get("profile") for metadata in contents.metadata)
        return any(name is not None and not self.profiles.versions_of(name) for name in names)

    def may_read_body(self, field: str) -> bool:
        paths = (path for profile in self.profiles.all for name, path in profile.lineage if name == field)
        return field in (*_IN_EVENTS, "trace_id") or any(path.in_body for path in paths)

    def digests(self) -> dict[str, str]:
        """Return, for each field, a digest of all that decides its values."""
        return {field: self._digest(field) for field in self.fields if field not in FIXED_FIELDS}

    def _digest(self, field: str) -> str:
        declaring = {profile.declared.name for profile in self.profiles.all if field in profile.declared.lineage}
        versions = [profile.declared for name in declaring for profile in self.profiles.versions_of(name)]
        paths = sorted(
            encode((each.name, each.version, each.embedded_as, each.lineage.get(field))) for each in versions
        )
        if field in _IN_EVENTS:
            paths.append(_IN_EVENTS[field].text.encode())
        header = self._config.header.lower() if self._config.enabled else None
        return sha256(encode((_VERSION, header, paths))).hexdigest()[:16]
