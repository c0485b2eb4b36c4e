"""Config for getting messages from JetStream."""

import re
from contextlib import suppress
from typing import Annotated, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PlainSerializer, SecretStr, model_validator

from nats_sinks.common import subjects
from nats_sinks.config.base import (
    AnyCase,
    ConfigPath,
    Section,
    Subject,
    SubjectPattern,
    Switchable,
    encode_login,
    is_host,
    redact_url,
    split_scheme,
)


def _name(text: str) -> str:
    if not re.fullmatch(r"[^\s.*>/\\]{1,255}", text) or not text.isprintable():
        raise ValueError("must be a name with no spaces, dots, slashes, `*` or `>`")
    return text


def _url(text: str) -> str:
    scheme, rest = split_scheme(text.strip())
    url = encode_login((scheme.lower() or "nats://") + rest)
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = " " not in url and re.fullmatch(r"[!-~]*", parts.path + parts.query)
        if is_plain and parts.scheme in ("nats", "tls", "ws", "wss") and is_host(parts.hostname) and parts.port != 0:
            return parts.geturl()
    raise ValueError(
        "must be addresses such as nats://127.0.0.1:4222, tls://host:4222 or wss://host, with commas between"
    )


def _urls(text: str) -> str:
    addresses = text.strip().strip(",").split(",")
    # What follows such a comma could be the rest of a password, which must not be taken for a host.
    if any("@" in each and not split_scheme(each.strip())[0] for each in addresses[1:]):
        raise ValueError(
            "has a comma before an `@`. Write one in a password as %2C, and begin each address with nats://"
        )
    return ",".join(map(_url, addresses))


def _host(text: str) -> str:
    if text and not is_host(text):
        raise ValueError("must be a host's name, such as nats.example.com")
    return text


def _redacted_urls(text: str) -> str:
    return ",".join(map(redact_url, text.split(",")))


def _prefix(text: str) -> str:
    prefix = text.strip().removesuffix(">").removesuffix(".")
    if not subjects.is_literal(prefix):
        raise ValueError("must be the start of a NATS subject, such as `_INBOX_custody` or `JS.owner.API`")
    return prefix


Name = Annotated[str, AfterValidator(_name)]
Rate = Annotated[float, Field(gt=0, strict=True)]
Url = Annotated[str, AfterValidator(_urls), PlainSerializer(_redacted_urls)]
Prefix = Annotated[str, AfterValidator(_prefix)]


class NatsConfig(Section):
    secret_files: ClassVar[tuple[str, ...]] = ("creds_file", "nkey_seed_file", "tls_key_file")

    url: Url | None = None
    """The server, or several with commas between. Without `url` or `urls`, nats://127.0.0.1:4222."""
    urls: list[Url] = Field(default_factory=list)
    """Several servers of one cluster."""
    stream: Name
    consumer: Name
    """The durable consumer's name."""
    subject: SubjectPattern | None = None
    """The consumer's filter. Without it, the whole stream."""
    max_messages_per_second: Rate | None = None
    """Pull no faster than this. Nothing is dropped."""
    domain: Name | None = None
    """The JetStream domain."""
    api_prefix: Prefix | None = None
    """In place of $JS.API, where JetStream is imported from another account."""
    inbox_prefix: Prefix | None = None
    """Where answers and pulled messages arrive."""
    user: str | None = None
    password: SecretStr | None = None
    password_env: str | None = None
    password_file: ConfigPath | None = None
    token: SecretStr | None = None
    token_env: str | None = None
    token_file: ConfigPath | None = None
    creds_file: ConfigPath | None = None
    nkey_seed_file: ConfigPath | None = None
    tls_ca_file: ConfigPath | None = None
    tls_cert_file: ConfigPath | None = None
    tls_key_file: ConfigPath | None = None
    tls_server_name: Annotated[str, AfterValidator(_host)] | None = None
    """The name in the server's certificate, if it is not the one in the address."""
    tls_handshake_first: bool = False
    """For a server with `handshake_first`, or behind a proxy that speaks TLS."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.url and self.urls:
            raise ValueError("set either url or urls, not both")
        if len({server.startswith("ws") for server in self.servers}) > 1:
            raise ValueError("WebSocket addresses cannot be mixed with others")
        if self.domain and self.api_prefix:
            raise ValueError("set either domain or api_prefix, not both")
        if bool(self.user) != self.has_secret("password"):
            raise ValueError("user and password go together: set both or neither")
        if sum(map(bool, (self.user, self.has_secret("token"), self.creds_file, self.nkey_seed_file))) > 1:
            raise ValueError("set only one of user, token, creds_file and nkey_seed_file")
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("tls_key_file needs tls_cert_file")
        return self

    @property
    def servers(self) -> list[str]:
        return ",".join(self.urls or [self.url or "nats://127.0.0.1:4222"]).split(",")


class ConsumerConfig(Section):
    mode: Annotated[Literal["create_if_missing", "bind_only", "reconcile"], AnyCase] = "create_if_missing"
    """`bind_only` never creates the consumer; `reconcile` also updates one that differs."""
    filter_subjects: list[SubjectPattern] = Field(default_factory=list)
    """Several filters, in place of `nats.subject`. Needs nats-server 2.10."""
    deliver_policy: Annotated[Literal["all", "new", "last", "last_per_subject"], AnyCase] = "all"
    """Where a new consumer starts."""
    ack_wait_seconds: float = Field(default=15, ge=0.5, le=86_400)
    """How long the server waits for a dead daemon before it delivers its messages again."""
    max_ack_pending: int = Field(default=65_536, ge=1)
    """Unacknowledged messages, over all workers."""


class DeliveryConfig(Section):
    batch_size: int = Field(default=4096, ge=1, le=65_536)
    """The most messages in one commit; by default 2048 for a database. No timer waits for a batch to fill."""
    batch_bytes: int = Field(default=8 * 2**20, ge=1024, le=32 * 2**20)
    """The most bytes in one commit; a larger message goes alone."""
    helper_process: bool = True
    """With a second core, a second process checks a share of a backlog."""
    retry_backoff_ms: int = Field(default=250, ge=1)
    """The first wait after a store fault. It doubles each time."""
    retry_backoff_max_ms: int = Field(default=10_000, ge=1)


class DeadLetterConfig(Switchable):
    subject: Subject | None = None
    """Rejected messages are also published here. A stream must keep this subject."""

    @model_validator(mode="after")
    def _has_subject(self) -> Self:
        if self.enabled and not self.subject:
            raise ValueError("set subject, or set enabled to false")
        return self

    @property
    def active_subject(self) -> str | None:
        return self.subject if self.enabled else None
