"""The config's `sink` section for the file store."""

from typing import Literal

from pydantic import Field

from nats_sinks.config.base import ConfigPath
from nats_sinks.config.model import SinkOptions


class FileOptions(SinkOptions):
    directory: ConfigPath
    compression: Literal["none", "zstd"] = "none"
    """With `zstd`, sealed segments become `*.jsonl.zst`."""
    segment_bytes: int = Field(default=64 * 2**20, ge=1)
    """A new segment starts once the last has this size."""
    segment_seconds: float = Field(default=86_400, gt=0)
    """A new segment starts once the last is this old."""
