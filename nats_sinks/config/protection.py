"""Config for signatures, policy, encryption and artifacts."""

import binascii
from base64 import b64decode
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, StringConstraints, model_validator

from nats_sinks.common import subjects
from nats_sinks.config.base import AnyCase, ConfigPath, Section, SubjectPattern, Switchable
from nats_sinks.config.metadata import Labels, Marking
from nats_sinks.errors import ConfigError

KeyId = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=128)]
SignedField = Literal[
    "subject", "message_id", "priority", "classification", "labels", "mission_metadata", "security_labels"
]


def decode_key(text: str, what: str, sizes: range = range(32, 33)) -> bytes:
    try:
        key = b64decode("".join(text.split()), validate=True)
    except binascii.Error, ValueError:
        key = b""
    if len(key) not in sizes:
        size = sizes[0] if len(sizes) == 1 else f"at least {sizes[0]}"
        raise ConfigError(f"{what}: must be {size} bytes in base64. `nats-sink keys make` makes one.")
    return key


class HasKey(Section):
    key_id: KeyId | None = None
    key_b64: SecretStr | None = None
    key_b64_env: str | None = None
    key_b64_file: ConfigPath | None = None

    @model_validator(mode="after")
    def _key_has_id(self) -> Self:
        if self.has_secret("key_b64") and not self.key_id:
            raise ValueError("a key needs a key_id, by which records name it")
        return self

    def key(self, section: str, sizes: range = range(32, 33)) -> bytes:
        return decode_key(self.secret("key_b64") or "", f"{section}: key_b64 of `{self.key_id}`", sizes)


class NeedsKey(HasKey):
    @model_validator(mode="after")
    def _has_key(self) -> Self:
        if not self.has_secret("key_b64"):
            raise ValueError("needs key_id, and key_b64, key_b64_env or key_b64_file")
        return self


class SignatureRule(NeedsKey):
    subject: SubjectPattern
    algorithm: Annotated[Literal["hmac-sha256", "ed25519"], AnyCase]
    signed_fields: list[Annotated[SignedField, AnyCase]]
    """What the signature covers besides the body. A field that is left out can be changed in transit."""


class AuthenticityConfig(Switchable):
    unmatched_subject_action: Annotated[Literal["reject", "quarantine", "allow"], AnyCase] = "reject"
    """For a subject that no rule matches. `reject` and `quarantine` mean the same."""
    rules: list[SignatureRule] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_rules(self) -> Self:
        if self.enabled and not self.rules:
            raise ValueError("add a rule with a key, or set enabled to false")
        return self


class PolicyRule(Section):
    subject: SubjectPattern = ">"
    require_priority: bool = False
    require_classification: bool = False
    require_mission_metadata: bool = False
    require_profiles: list[str] | bool = False
    """The message must name one of these known profiles; with true, any known one."""
    required_labels: Labels = Field(default_factory=list)
    max_payload_bytes: int | None = Field(default=None, ge=0)
    allowed_classifications: list[Marking] | None = Field(default=None, min_length=1)
    allowed_tenants: list[Marking] | None = Field(default=None, min_length=1)
    allowed_regions: list[Marking] | None = Field(default=None, min_length=1)

    @property
    def excludes(self) -> bool:
        return bool(self.allowed_classifications or self.allowed_tenants or self.allowed_regions)


class PolicyConfig(Switchable):
    rules: list[PolicyRule] = Field(default_factory=list)
    """Every rule that matches a subject applies."""


class EncryptionRule(HasKey):
    subject: SubjectPattern
    enabled: bool = True


class EncryptionConfig(HasKey, Switchable):
    rules: list[EncryptionRule] = Field(default_factory=list)
    """The first match decides. Other subjects use the top-level key, if there is one."""
    old_keys: list[NeedsKey] = Field(default_factory=list)
    """Only for reading."""
    digest_key_b64: SecretStr | None = None
    """Keys the digests of encrypted bodies, and never rotates. By default digest.key in the state directory."""
    digest_key_b64_env: str | None = None
    digest_key_b64_file: ConfigPath | None = None

    @model_validator(mode="after")
    def _never_plain_by_accident(self) -> Self:
        if self.rules and not self.enabled:
            raise ValueError(
                "has rules but enabled is false, so bodies would be stored in plain. Set enabled to true, with a last "
                'rule {"subject": ">", "enabled": false} if other subjects are to stay plain; or remove the rules'
            )
        known = {each.key_id for each in self.keys}
        used = [key_id for _, key_id in self.choices if key_id is not False]
        if self.enabled and (not used or not known.issuperset(used)):
            raise ValueError("needs key_id and key_b64, at the top or in each rule. `nats-sink keys make` makes a key")
        return self

    def check_secrets(self) -> None:
        """Old keys too: one that is found wrong only when it is needed may be gone by then."""
        super().check_secrets()
        for key_id in {each.key_id or "" for each in self.keys}:
            self.key_named(key_id)
        self.digest_key()

    def key_named(self, key_id: str) -> bytes:
        found = {each.key("encryption") for each in self.keys if each.key_id == key_id}
        if len(found) != 1:
            cause = "two different keys have" if found else "no key has"
            advice = "Give each key its own id, and keep earlier ones in encryption.old_keys"
            raise ConfigError(f"encryption: {cause} the key_id `{key_id}`. {advice}.")
        return found.pop()

    def digest_key(self) -> bytes | None:
        text = self.secret("digest_key_b64")
        return None if text is None else decode_key(text, "encryption.digest_key_b64")

    @property
    def keys(self) -> list[HasKey]:
        return [each for each in (self, *self.rules, *self.old_keys) if each.has_secret("key_b64")]

    @property
    def choices(self) -> list[tuple[str, str | Literal[False] | None]]:
        """Subject patterns in order, each with its key id, or False for plain."""
        rules = [(rule.subject, rule.enabled and (rule.key_id or self.key_id)) for rule in self.rules]
        return [*rules, *([(">", self.key_id)] if self.key_id else [])] if self.enabled else []

    def may_encrypt(self, pattern: str) -> bool:
        """Whether any subject that `pattern` takes is encrypted."""
        for ours, key_id in self.choices:
            if key_id and subjects.overlap(ours, pattern):
                return True
            if subjects.covers(ours, pattern):
                break
        return False


class ArtifactsConfig(Section):
    bucket: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$")]
    """The JetStream object store that manifests name their objects in."""
    directory: ConfigPath
    subjects: list[SubjectPattern] = Field(default_factory=lambda: [">"], min_length=1)
    """The manifests whose objects are kept."""
    wait_seconds: float = Field(default=30, ge=0, le=86_400)
    """How long a manifest waits for a late object."""
