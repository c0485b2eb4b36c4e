"""Config for what passes a store's records on."""

import json
import os
import re
from contextlib import suppress
from functools import cache
from hashlib import sha256
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PlainSerializer, SecretStr, create_model, model_validator

from nats_sinks.config.base import ConfigPath, Section, Subject, is_host, redact_url
from nats_sinks.config.routing import DEFAULT_STORE
from nats_sinks.config.sinks import sink_class
from nats_sinks.errors import ConfigError

CHECKPOINTS = "checkpoints"
"""The name of the follower that `ledger.checkpoint_subject` starts."""

_OUR_HEADERS = {"host", "content-type", "content-length", "transfer-encoding", "idempotency-key", "nats-sinks-log"}


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def _stable_text(value: object) -> str:
    if isinstance(value, set | frozenset):
        return str(sorted(map(str, value)))
    return os.path.realpath(value) if isinstance(value, Path) else str(value)


class FollowerConfig(Section):
    type: str
    store: str = DEFAULT_STORE
    """The store that it follows."""

    @property
    def target(self) -> str:
        """Stands for where it delivers, with no secret in it. A follower with a new target starts over."""
        keys = self.model_dump(exclude_defaults=True)
        return f"{self.type} {_digest(json.dumps(keys, sort_keys=True, default=_stable_text))}"


class ReplicaConfig(FollowerConfig):
    artifacts_directory: ConfigPath | None = None
    """Artifacts are copied here. Without it, the replica relies on those of the store that it follows."""


def is_http_url(text: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(text)
        is_plain = re.fullmatch(r"[!-~]+", text) and "@" not in parts.netloc and not parts.fragment
        return bool(is_plain and parts.scheme in ("http", "https") and is_host(parts.hostname) and parts.port != 0)
    return False


def origin_of_url(url: str) -> str:
    """Return what messages show of a URL, since its path or query can be a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


def _http_url(text: str) -> str:
    if is_http_url(text):
        return text
    raise ValueError("must be an address such as https://host/path, in ASCII and with no login. A secret is `token`")


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", text) or text.lower() in _OUR_HEADERS:
        raise ValueError("must be the name of a header that is free to set, such as X-Api-Key")
    return text


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class HttpConfig(FollowerConfig):
    secret_files: ClassVar[tuple[str, ...]] = ("tls_key_file",)

    url: Annotated[str, AfterValidator(_http_url), PlainSerializer(redact_url)]
    token: SecretStr | None = None
    """Sent as `Authorization: Bearer`."""
    token_env: str | None = None
    token_file: ConfigPath | None = None
    token_header: Annotated[str, AfterValidator(_header_name)] | None = None
    """Send the token as the whole value of this header instead."""
    tls_ca_file: ConfigPath | None = None
    tls_cert_file: ConfigPath | None = None
    tls_key_file: ConfigPath | None = None
    timeout_seconds: float = Field(default=30, gt=0, le=3600)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        parts = urlsplit(self.url)
        if self.token_header and not self.has_secret("token"):
            raise ValueError("token_header needs token, token_env or token_file")
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("tls_key_file needs tls_cert_file")
        if parts.scheme == "http" and (self.tls_ca_file or self.tls_cert_file):
            raise ValueError("the tls_* files need a url that starts with https://")
        if parts.scheme == "http" and self.has_secret("token") and not _is_loopback(parts.hostname or ""):
            raise ValueError("the token would cross the network in plain. Use a url that starts with https://")
        return self

    @property
    def origin(self) -> str:
        return origin_of_url(self.url)

    @property
    def target(self) -> str:
        return f"{self.origin} {_digest(redact_url(self.url))}"


class ReceiptsConfig(FollowerConfig):
    subject: Subject
    """Each receipt is published on this, a dot, and its message's subject."""

    @property
    def target(self) -> str:
        return self.subject


OWN_TYPES: dict[str, type[FollowerConfig]] = {"http": HttpConfig, "receipts": ReceiptsConfig}


def keeps_logs(sink_type: str) -> bool:
    return hasattr(sink_class(sink_type), "make_replica")


@cache
def follower_model(name: str) -> type[FollowerConfig]:
    """Return the model of a type of follower. That of a sink has the sink's own keys too."""
    if name in OWN_TYPES:
        return OWN_TYPES[name]
    options = sink_class(name).Options
    if "store" in options.model_fields:
        raise ConfigError(f"sink.type: the `{name}` sink has a key `store` of its own, so it cannot be a follower.")
    base = ReplicaConfig if keeps_logs(name) else FollowerConfig
    model: type[FollowerConfig] = create_model(f"{name.title()}Follower", __base__=(options, base))
    return model
