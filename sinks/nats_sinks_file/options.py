"""The config's `sink` section for the file store."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from nats_sinks.common.times import parse_duration
from nats_sinks.config.base import AnyCase, ConfigPath, Section
from nats_sinks.config.model import SinkOptions
from nats_sinks.config.retention import Keep, RetentionConfig, keep_ns

_MAX_LOCK_NS = parse_duration("100y")


def _bucket_url(text: str) -> str:
    text = text.strip().rstrip("/")
    if not re.fullmatch(r"s3://[A-Za-z0-9][\w.-]{1,254}(/(?!\.\.?(/|$))[\w.=+-]+){0,20}", text, re.ASCII):
        raise ValueError("must be a bucket and a prefix of letters, digits and `._=+-/`, such as s3://bucket/custody")
    return text


def _endpoint(text: str) -> str:
    label = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
    host = rf"\[[0-9a-fA-F:]+\]|{label}(\.{label})*"
    parts = re.fullmatch(rf"https?://({host})(:(?P<port>[0-9]{{1,5}}))?(/[\w./-]*)?", text)
    if not parts or int(parts["port"] or 0) > 65_535:
        raise ValueError("must be an address such as https://s3.example.com:9000, with no login in it")
    return text


def _lock(text: str) -> str:
    if not 10**9 <= parse_duration(text) <= _MAX_LOCK_NS:
        raise ValueError("must be from 1s to 100y. Leave it out for no lock")
    return text.strip()


class ColdOptions(Section):
    url: Annotated[str, AfterValidator(_bucket_url)]
    """Such as s3://bucket/prefix. Credentials and the region come from the usual AWS variables and files."""
    endpoint_url: Annotated[str, AfterValidator(_endpoint)] | None = None
    """For storage other than Amazon's."""
    local_for: Keep = "forever"
    """How long a local copy stays, from the time of storing."""
    lock_for: Annotated[str, AfterValidator(_lock)] | None = None
    """How long an object is locked, from its upload."""
    lock_mode: Annotated[Literal["compliance", "governance"], AnyCase] = "compliance"

    @model_validator(mode="before")
    @classmethod
    def _mode_has_a_lock(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("lock_mode") and "lock_for" not in data:
            raise ValueError("lock_mode locks nothing without lock_for. Set that, or remove it")
        return data

    @cached_property
    def local_ns(self) -> float:
        return keep_ns(self.local_for)

    @cached_property
    def lock_ns(self) -> int:
        return parse_duration(self.lock_for) if self.lock_for else 0


class FileOptions(SinkOptions):
    directory: ConfigPath
    compression: Literal["none", "zstd"] = "none"
    """With `zstd`, sealed segments become `*.jsonl.zst`. It is the default with `cold`."""
    segment_bytes: int = Field(default=64 * 2**20, ge=1)
    """A new segment starts once the last has this size."""
    segment_seconds: float = Field(default=86_400, gt=0)
    """A new segment starts once the last is this old."""
    cold: ColdOptions | None = None
    """A bucket for sealed segments and artifacts."""

    @model_validator(mode="before")
    @classmethod
    def _cold_is_compressed(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and data.get("cold") is not None):
            return data
        if data.get("compression") == "none":
            raise ValueError('only compressed segments are uploaded, so `cold` needs `compression = "zstd"`')
        return {"compression": "zstd", **data}

    def check_retention(self, retention: RetentionConfig) -> None:
        for rule in retention.rules:
            if self.cold and self.cold.lock_ns > rule.keep_ns:
                raise ValueError(
                    f"cold.lock_for is {self.cold.lock_for}, so what a retention rule keeps for {rule.keep} "
                    "could not be erased in time. Shorten the lock, or keep longer"
                )
