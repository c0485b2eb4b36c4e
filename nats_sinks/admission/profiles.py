"""All known profiles, built in or from `profile_dirs`, and which of them a message gets."""

import logging
import os
import re
from importlib.resources import files
from itertools import repeat
from pathlib import Path
from typing import Any

from nats_sinks.admission.declaration import BLOCK, Declaration
from nats_sinks.admission.findings import Findings
from nats_sinks.admission.profile import Profile
from nats_sinks.config.base import read_text
from nats_sinks.config.metadata import MissionMetadataConfig
from nats_sinks.config.parsing import parse_json, validate
from nats_sinks.errors import ConfigError, Rejection
from nats_sinks.records.envelope import NatsEnvelope

logger = logging.getLogger(__name__)


def _load(path: Path) -> Profile:
    schema = parse_json(read_text(path, "the profile"), path)
    if not (isinstance(schema, dict) and isinstance(schema.get(BLOCK), dict)):
        raise ConfigError(f'{path}: is no profile. Add "{BLOCK}": {{"name": "...", "version": 1}} to the schema.')
    declared = validate(Declaration, schema[BLOCK], {}, f"{path}: {BLOCK}")
    try:
        return Profile(schema, declared)
    except Exception as error:  # jsonschema-rs's errors share no base class.
        cause = str(error).split("\n")[0]
        raise ConfigError(f"{path}: is not a valid JSON Schema: {cause}. Fix the schema.") from None


def _files_in(directory: Path) -> list[Path]:
    try:
        paths = sorted(directory.iterdir())
    except OSError as error:
        raise ConfigError(f"mission_metadata.profile_dirs: {directory}: {error.strerror}. Fix the path.") from None
    return [path for path in paths if path.suffix.lower() == ".json" and not path.name.startswith(".")]


def _version_key(version: object) -> str:
    """1, 1.0, "1" and "1.0" are one version."""
    return str(version).removesuffix(".0")


def _version_order(profile: Profile) -> list[int | str]:
    parts = re.split(r"([0-9]+)", str(profile.declared.version))
    return [int(part) if part.isdigit() else part for part in parts]


class Profiles:
    def __init__(self, config: MissionMetadataConfig) -> None:
        self._allowed = frozenset(config.allowed_profiles)
        self._versions: dict[str, dict[str | None, Profile]] = {}
        self._embedded: dict[str, Profile] = {}
        sources: dict[Profile, Path] = {}
        directories = Path(str(files("nats_sinks_profiles"))), *config.profile_dirs
        for directory in dict.fromkeys(map(os.path.realpath, directories)):
            for path in _files_in(Path(directory)):
                profile = _load(path)
                sources[profile] = path
                versions = self._versions.setdefault(profile.declared.name, {})
                if (other := versions.setdefault(_version_key(profile.declared.version), profile)) is not profile:
                    raise ConfigError(f"{path}: {sources[other]} is {other.label} too. Change the name or version.")
        self.all = list(sources)
        self._numbered = {(each.declared.name, each.declared.version): each for each in self.all}
        # With no version named, the lowest: adding a version then changes no old publisher's result.
        for profile in sorted(self.all, key=_version_order):
            self._versions[profile.declared.name].setdefault(None, profile)
            if key := profile.declared.embedded_as:
                other = self._embedded.setdefault(key, profile)
                if other.declared.name != profile.declared.name:
                    raise ConfigError(f"{sources[profile]}: {sources[other]} is embedded as `{key}` too. Change one.")
        self._embedded_keys = tuple(self._embedded)
        if unknown := self._allowed - self._versions.keys():
            logger.warning("allowed_profiles has %s, which no profile defines.", ", ".join(sorted(unknown)))

    def versions_of(self, name: object) -> list[Profile]:
        return list(dict.fromkeys(self._versions.get(name, {}).values())) if type(name) is str else []

    def get(self, name: object, version: object = None) -> Profile | None:
        versions = self._versions.get(name) if type(name) is str else None
        return versions.get(None if version is None else _version_key(version)) if versions else None

    def named_by(self, metadata: dict[str, Any]) -> Profile | None:
        name, version = metadata.get("profile"), metadata.get("profile_version")
        if type(name) is str and type(version) is int and (known := self._numbered.get((name, version))):
            return known
        return self.get(name, version)

    def applying_to(self, metadata: dict[str, Any]) -> list[tuple[Profile, Any, str]]:
        """Each profile, with the part of the metadata that it is for, and that part's path."""
        parts = {key: each for key, each in self._embedded.items() if metadata.get(key) is not None}
        if (profile := self.named_by(metadata)) and (own_key := profile.declared.embedded_as) in parts:
            parts[own_key], profile = profile, None
        embedded = [(each, metadata[key], f"metadata.{key}") for key, each in parts.items()]
        return [(profile, metadata, "metadata"), *embedded] if profile else embedded

    def have_nothing_to_say(self, all_metadata: list[dict[str, Any]]) -> bool:
        """Say quickly whether `check` would pass each of these and draw nothing, as when a gateway sends one kind."""
        names = list(map(dict.get, all_metadata, repeat("profile")))
        versions = list(map(dict.get, all_metadata, repeat("profile_version")))
        if not names:
            return True
        if (
            names.count(names[0]) < len(names)
            or len({*map(type, versions)}) > 1
            or versions.count(versions[0]) < len(names)
        ):
            return False
        if not set().union(*all_metadata).isdisjoint(self._embedded_keys):
            return False
        if (profile := self.named_by(all_metadata[0])) is None:
            return names[0] is None
        is_allowed = not self._allowed or profile.declared.name in self._allowed
        return is_allowed and not profile.declares_more and all(map(profile.is_valid, all_metadata))

    def check(self, envelope: NatsEnvelope, metadata: dict[str, Any]) -> Findings | None:
        """A fault is noted on the envelope. None if the profiles draw nothing from the message."""
        profile = self.named_by(metadata)
        if profile is None and metadata.get("profile") is not None:
            envelope.flag("profile_unknown")
            if self._allowed:
                envelope.reject("profile_unknown", "metadata.profile and profile_version name no known profile")
        elif profile and self._allowed and profile.declared.name not in self._allowed:
            envelope.reject("profile_not_allowed", f"{profile.label}: metadata.profile is not in allowed_profiles")
        plain = profile is None or (not profile.declares_more and profile.is_valid(metadata))
        if plain and metadata.keys().isdisjoint(self._embedded_keys):
            return None
        findings = Findings(envelope)
        try:
            for each, part, where in self.applying_to(metadata):
                each.apply(findings, part, where)
        except Rejection as rejection:
            envelope.reject(rejection.reason, rejection.detail)
        return findings
