"""The whole config."""

import os
import re
from itertools import product
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, SerializeAsAny, model_validator

from nats_sinks.common import subjects
from nats_sinks.config.base import AnyCase, ConfigPath, PathToField, Section, Subject, Switchable
from nats_sinks.config.followers import (
    CHECKPOINTS,
    FollowerConfig,
    ReceiptsConfig,
    ReplicaConfig,
    keeps_logs,
    origin_of_url,
)
from nats_sinks.config.metadata import MessageMetadataConfig, MissionMetadataConfig
from nats_sinks.config.protection import ArtifactsConfig, AuthenticityConfig, EncryptionConfig, PolicyConfig
from nats_sinks.config.retention import RetentionConfig
from nats_sinks.config.routing import DEFAULT_STORE, OwnName, Route, SourceConfig
from nats_sinks.config.transport import ConsumerConfig, DeadLetterConfig, DeliveryConfig, NatsConfig
from nats_sinks.config.witnesses import Url, WitnessConfig, each_once
from nats_sinks.ledger.note import Verifier


def default_state_directory() -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):
        return Path(given.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "nats-custody"


def _public_key(text: str) -> str:
    try:
        return str(Verifier.parse(text))
    except ValueError as error:
        raise ValueError(f"must be the text of a public key, as in signing.pub, but {error}") from None


class LedgerConfig(Section):
    state_directory: ConfigPath = Field(default_factory=default_state_directory)
    """Holds the keys and the last checkpoint of each log. Keep it outside the store."""
    key_file: ConfigPath | None = None
    """The signing key. By default signing.key in the state directory, made on the first run."""
    trusted_keys: list[Annotated[str, AfterValidator(_public_key)]] = Field(default_factory=list)
    """More public keys to accept, besides those in the state directory."""
    checkpoint_subject: Subject | None = None
    """The daemon publishes each log's signed head here, every two seconds while it grows."""
    witnesses: Annotated[list[WitnessConfig], AfterValidator(each_once)] = Field(default_factory=list, max_length=16)
    """They cosign the heads of every log (c2sp.org/tlog-witness)."""
    timestamp_url: Url | None = None
    """An RFC 3161 authority, which timestamps the heads of every log."""

    @property
    def attesters(self) -> dict[str, str]:
        """The URL of each witness and of the timestamp authority, by the name that logs and messages give it."""
        found = {witness.verifier.label: witness.url for witness in self.witnesses}
        return found | ({origin_of_url(self.timestamp_url): self.timestamp_url} if self.timestamp_url else {})


Level = Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]


class LoggingConfig(Section):
    level: Annotated[Level, BeforeValidator(lambda value: str(value).strip().upper())] = "INFO"
    format: Annotated[Literal["text", "json"], AnyCase] = "text"


def _address(text: str) -> tuple[str, int]:
    if not (parts := re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)) or int(parts[3]) > 65_535:
        raise ValueError("must be a host and a port, such as 127.0.0.1:9108, or 0.0.0.0:9108 in a container")
    return parts[1] or parts[2], int(parts[3])


class MetricsConfig(Switchable):
    listen: Annotated[str, AfterValidator(lambda text: _address(text) and text)] = "127.0.0.1:9108"
    """For /metrics, /healthz and /readyz. They have no login."""
    event_freshness_enabled: bool = False
    """Adds the age of events, which can be sensitive."""
    event_stale_after_seconds: float = Field(default=300, gt=0)

    @property
    def address(self) -> tuple[str, int]:
        return _address(self.listen)


class IdempotencyConfig(Section):
    strategy: Annotated[Literal["stream_sequence", "message_id", "fingerprint"], AnyCase] = "stream_sequence"
    """What makes two published messages the same event. A redelivery never adds a record, under any."""
    fields: list[PathToField] = Field(default_factory=list)
    """For `fingerprint`. By default the subject, the mission metadata and the whole body."""

    @model_validator(mode="after")
    def _fields_are_used(self) -> Self:
        if self.fields and self.strategy != "fingerprint":
            raise ValueError("fields are for the strategy `fingerprint`. Set that, or remove them")
        return self


class SinkOptions(Section):
    """The `sink` section. Each sink extends it with its own keys."""

    delivery_defaults: ClassVar[dict[str, int]] = {}
    """Keys of the `delivery` section for which another default suits this sink."""

    type: str
    idempotency: IdempotencyConfig = Field(default_factory=IdempotencyConfig)

    def check_retention(self, retention: RetentionConfig) -> None:
        """Raise ValueError if the sink could not keep to these rules."""


class Config(Section):
    nats: NatsConfig
    sink: SerializeAsAny[SinkOptions]
    sources: list[SourceConfig] = Field(default_factory=list, max_length=64)
    """More streams and consumers on the same server, besides that of `nats`."""
    stores: dict[OwnName, SerializeAsAny[SinkOptions]] = Field(default_factory=dict, max_length=32)
    """More stores, by name. Each takes the keys of `sink`."""
    routes: list[Route] = Field(default_factory=list, max_length=1000)
    """The first that matches decides a message's store. What none takes goes to `sink`."""
    followers: dict[OwnName, SerializeAsAny[FollowerConfig]] = Field(default_factory=dict, max_length=32)
    """What each store's records are passed on to, by name: replicas, other sinks, `http` and `receipts`."""
    consumer_management: ConsumerConfig = Field(default_factory=ConsumerConfig)
    delivery: DeliveryConfig = Field(default_factory=DeliveryConfig)
    dead_letter: DeadLetterConfig = Field(default_factory=DeadLetterConfig)
    message_metadata: MessageMetadataConfig = Field(default_factory=MessageMetadataConfig)
    mission_metadata: MissionMetadataConfig = Field(default_factory=MissionMetadataConfig)
    message_authenticity: AuthenticityConfig = Field(default_factory=AuthenticityConfig)
    pre_sink_policy: PolicyConfig = Field(default_factory=PolicyConfig)
    encryption: EncryptionConfig = Field(default_factory=EncryptionConfig)
    artifacts: ArtifactsConfig | None = None
    retention: RetentionConfig = Field(default_factory=RetentionConfig)
    ledger: LedgerConfig = Field(default_factory=LedgerConfig)
    metrics: MetricsConfig = Field(default_factory=MetricsConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)

    _whole: Config | None = PrivateAttr(default=None)
    _store_name: str = PrivateAttr(default=DEFAULT_STORE)
    _is_made_up: bool = PrivateAttr(default=False)

    @classmethod
    def around(cls, sink: SinkOptions) -> Self:
        """Make up a config for someone who has only a store."""
        config = cls(nats=NatsConfig(stream="unknown", consumer="unknown"), sink=sink)
        config._is_made_up = True
        return config

    @property
    def is_made_up(self) -> bool:
        """Whether only the store is known: no server, source, key or rule."""
        return self._is_made_up

    @property
    def whole(self) -> Config:
        """The config as it was written, if this one was narrowed to a store."""
        return self._whole or self

    @property
    def store_name(self) -> str:
        return self._store_name

    @property
    def store_key(self) -> str:
        """The section that describes this config's store."""
        if self._store_name == DEFAULT_STORE:
            return "sink"
        return f"{'stores' if self._store_name in self.whole.stores else 'followers'}.{self._store_name}"

    @property
    def store_names(self) -> list[str]:
        return [DEFAULT_STORE, *self.stores]

    @property
    def replica_names(self) -> list[str]:
        return [name for name, follower in self.followers.items() if isinstance(follower, ReplicaConfig)]

    @property
    def is_replica(self) -> bool:
        return self._store_name in self.replica_names

    @property
    def stands_for(self) -> str:
        """The name of this config's store or, for a replica, of the store that it follows."""
        return self.followers[self._store_name].store if self.is_replica else self._store_name

    def followers_of(self, store: str) -> dict[str, FollowerConfig]:
        return {name: follower for name, follower in self.followers.items() if follower.store == store}

    def _for_follower(self, name: str) -> Config:
        follower = self.followers[name]
        followed = self.whole.for_store(follower.store)
        changes: dict[str, object] = {"sink": follower, "dead_letter": DeadLetterConfig()}
        if followed.artifacts and isinstance(follower, ReplicaConfig) and follower.artifacts_directory:
            changes["artifacts"] = followed.artifacts.model_copy(update={"directory": follower.artifacts_directory})
        narrowed = followed.model_copy(update=changes)
        narrowed._whole, narrowed._store_name = self.whole, name
        return narrowed

    def for_store(self, name: str) -> Config:
        """Return the config as it would be with that store alone, or with that follower as its sink.

        Only `sink` has the DLQ.
        """
        if isinstance(self.followers.get(name), SinkOptions):
            return self._for_follower(name)
        if not self.stores and name == DEFAULT_STORE:
            return self
        changes: dict[str, object] = {"stores": {}, "routes": []}
        if name != DEFAULT_STORE:
            changes |= {"sink": self.stores[name], "dead_letter": DeadLetterConfig()}
            if self.artifacts:
                directory = self.artifacts.directory / "stores" / name
                changes["artifacts"] = self.artifacts.model_copy(update={"directory": directory})
        narrowed = self.model_copy(update=changes)
        narrowed._whole, narrowed._store_name = self.whole, name
        return narrowed

    @property
    def source_name(self) -> str:
        return f"{self.nats.stream}/{self.nats.consumer}"

    def by_source(self) -> list[Config]:
        """Return the config as it would be with each source alone."""
        configs = [self.model_copy(update={"sources": []}) if self.sources else self]
        for source in self.sources:
            own = source.model_dump(include={"stream", "consumer", "subject", "max_messages_per_second"})
            given = source.model_dump(include=source.model_fields_set - own.keys() | {"filter_subjects"})
            consumer = self.consumer_management.model_copy(update=given)
            nats = self.nats.model_copy(update=own)
            configs.append(self.model_copy(update={"sources": [], "nats": nats, "consumer_management": consumer}))
        return configs

    @property
    def filters(self) -> list[str]:
        """Empty means the whole stream."""
        subject = self.nats.subject
        return sorted(self.consumer_management.filter_subjects or ([subject] if subject not in (None, ">") else []))

    def takes(self, subject: str) -> bool:
        return any(subjects.matches(pattern, subject) for pattern in self.filters or [">"])

    @model_validator(mode="after")
    def _what_we_publish_leaves_the_filter(self) -> Self:
        ours = {
            "dead_letter.subject": self.dead_letter.active_subject,
            "ledger.checkpoint_subject": self.ledger.checkpoint_subject,
        }
        for key, subject in ours.items():
            filters = (pattern for source in self.by_source() for pattern in source.filters)
            if subject and any(subjects.matches(pattern, subject) for pattern in filters):
                raise ValueError(f"{key} is inside the consumer's own filter, and would loop. Choose one outside it")
        return self

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        for number, route in enumerate(self.routes):
            if route.store not in self.store_names:
                raise ValueError(f"routes[{number}].store: names no store. Use one of: {', '.join(self.store_names)}")
        sources = self.by_source()
        for number, source in enumerate(sources[1:]):
            for other in sources[: number + 1]:
                if other.source_name == source.source_name:
                    raise ValueError(f"sources[{number}]: {source.source_name} is read already. Name another consumer")
                pairs = product(source.filters or [">"], other.filters or [">"])
                if other.nats.stream == source.nats.stream and any(subjects.overlap(*pair) for pair in pairs):
                    raise ValueError(
                        f"sources[{number}]: takes some subjects of {other.source_name} too. Give each its own"
                    )
        return self

    @model_validator(mode="after")
    def _followers_fit(self) -> Self:
        filters = [pattern for source in self.by_source() for pattern in source.filters]
        for name, follower in self.followers.items():
            key = f"followers.{name}"
            if name in (*self.stores, CHECKPOINTS):
                raise ValueError(f"{key}: that name is taken. Choose another")
            if follower.store not in self.store_names:
                raise ValueError(f"{key}.store: names no store. Use one of: {', '.join(self.store_names)}")
            if not keeps_logs(kind := self.stores.get(follower.store, self.sink).type):
                raise ValueError(f"{key}: the `{kind}` sink keeps no log to follow. Follow files or a database")
            if isinstance(follower, ReplicaConfig) and follower.artifacts_directory and not self.artifacts:
                raise ValueError(f"{key}.artifacts_directory: needs the section `artifacts`. Add that, or remove this")
            if isinstance(follower, ReceiptsConfig) and any(
                subjects.overlap(pattern, f"{follower.subject}.>") for pattern in filters
            ):
                raise ValueError(f"{key}.subject is inside a consumer's filter, and would loop. Choose one outside it")
        return self

    @model_validator(mode="after")
    def _there_is_a_log_to_attest(self) -> Self:
        if self.ledger.attesters and not keeps_logs(self.sink.type):
            raise ValueError(
                f"ledger: the `{self.sink.type}` sink keeps no log to witness or timestamp. Use files or a database"
            )
        return self

    @model_validator(mode="after")
    def _stores_can_erase_in_time(self) -> Self:
        for store in self.sink, *self.stores.values():
            store.check_retention(self.retention)
        return self

    @model_validator(mode="after")
    def _nothing_is_lost_or_left_plain(self) -> Self:
        policy = self.pre_sink_policy
        if policy.enabled and any(rule.excludes for rule in policy.rules) and not self.dead_letter.enabled:
            raise ValueError(
                "pre_sink_policy: allowed_classifications, allowed_tenants and allowed_regions keep content out of "
                "the store and its quarantine, so it needs somewhere to go. Set dead_letter.subject"
            )
        if self.artifacts and any(map(self.encryption.may_encrypt, self.artifacts.subjects)):
            raise ValueError(
                "artifacts: objects are kept in plain, but some of their manifests' subjects are encrypted. "
                "List only plain subjects in artifacts.subjects"
            )
        return self
