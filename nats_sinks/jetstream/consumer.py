"""The durable consumer: made or found at start, and refused if its settings could lose a message."""

import asyncio
import logging
import re
import time
from copy import copy
from typing import Any

from nats_sinks.common import subjects
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError
from nats_sinks.jetstream.connection import ApiError, Connection
from nats_sinks.jetstream.streams import STREAM_NOT_FOUND, StreamInfo, stream_info

_CONSUMER_NOT_FOUND = 10014
_ACK_PENDING_ABOVE_LIMIT = 10121

logger = logging.getLogger(__name__)


class ConsumerInfo:
    def __init__(self, info: dict[str, Any]) -> None:
        self.config: dict[str, Any] = info["config"]
        self.stream: str = info.get("stream_name", "")
        self.name: str = info.get("name", "")
        self.paused: bool = info.get("paused", False)
        self.created: str = info["created"]
        self.pending: int = info["num_pending"]
        self.unacknowledged: int = info["num_ack_pending"]
        self.delivered: int = info["delivered"]["consumer_seq"]
        self.delivered_through: int = info["delivered"]["stream_seq"]
        self.waiting: int = info["num_waiting"]
        self.done_through: int = info["ack_floor" if self.unacknowledged else "delivered"]["stream_seq"]
        """No message up to this sequence will be delivered again."""

    @property
    def filters(self) -> list[str]:
        patterns = self.config.get("filter_subjects") or [self.config.get("filter_subject")]
        return sorted(pattern for pattern in patterns if pattern and pattern != ">")

    @property
    def ack_wait_seconds(self) -> float:
        return float(min(self.config.get("backoff") or [self.config["ack_wait"]])) / 1e9

    def describe_pause(self) -> str | None:
        if not self.paused:
            return None
        name, until = self.config.get("durable_name"), self.config.get("pause_until")
        return f"The consumer {name} is paused until {until}, and delivers nothing. Run `nats consumer resume`."

    def limit(self, setting: str, ours: int) -> int:
        """Our own figure, or the consumer's if that is lower."""
        theirs: int = self.config.get(setting) or -1
        return min(ours, theirs) if theirs > 0 else ours


def _unsafe_setting(info: ConsumerInfo) -> str | None:
    config = info.config
    if config.get("deliver_subject"):
        return "is a push consumer (it has a deliver_subject), and we pull"
    if config.get("ack_policy") != "explicit":
        return f"has ack_policy {config.get('ack_policy')}, so messages could be acknowledged before they are stored"
    if config.get("max_deliver", -1) > 0:
        return f"has max_deliver {config['max_deliver']}, so an outage would make it skip messages"
    if config.get("headers_only"):
        return "has headers_only, so it delivers no bodies"
    if not config.get("durable_name"):
        return "has no durable_name, so the server would delete it while we are down"
    if config.get("priority_groups"):
        return "has priority_groups, so it refuses pulls that name no group, as ours do"
    return None


def _seconds(nanoseconds: int) -> str:
    return f"{nanoseconds / 1e9:g} s"


class Consumer:
    info: ConsumerInfo
    _stream_info: StreamInfo

    def __init__(self, connection: Connection, config: Config) -> None:
        self._connection, self._config = connection, config
        self.stream, self.name = config.nats.stream, config.nats.consumer
        self.same_since_ns = 0
        """What was received before this may have come from another consumer of the same name."""
        self._seen_at, self._seen_epoch = 0.0, -1

    async def lookup(self) -> ConsumerInfo | None:
        try:
            return ConsumerInfo(await self._connection.api(f"CONSUMER.INFO.{self.stream}.{self.name}"))
        except ApiError as error:
            if error.code in (_CONSUMER_NOT_FOUND, STREAM_NOT_FOUND):
                return None
            raise

    async def bind(self, *, dry_run: bool = False) -> ConsumerInfo | None:
        """Find, create or update the consumer. A dry run changes nothing, and gives None if it would."""
        stream = self._stream_info = await stream_info(self._connection, self.stream)
        mode, filters = self._config.consumer_management.mode, self._config.filters
        info = await self.lookup()
        self._refuse_expiry_by_stream()
        if info is None:
            if mode == "bind_only":
                advice = "Create it, or set consumer_management.mode to create_if_missing"
                raise CustodyError(f"The consumer {self.name} does not exist on stream {self.stream}. {advice}.")
            for pattern in filters if stream.subjects else ():
                if not any(subjects.overlap(pattern, subject) for subject in stream.subjects or ()):
                    kept = ", ".join(stream.subjects or ())
                    raise CustodyError(f"The stream {self.stream} keeps {kept}, never {pattern}. Fix nats.subject.")
        if info is None or (mode == "reconcile" and self._differs(info)):
            if len(filters) > 1 and self._connection.server_version < (2, 10, 0):
                raise CustodyError("consumer_management.filter_subjects needs nats-server 2.10. Use one filter.")
            settings = {**(info.config if info else self._fixed_settings()), **self._changeable_settings()}
            if info:
                if self._loss_if_deleted():
                    settings["inactive_threshold"] = None
                updated = copy(info)
                updated.config = settings
                self._refuse(_unsafe_setting(updated) or self._may_vanish(updated))
            if dry_run:
                return None
            if info and info.filters != filters:
                logger.warning("Changing the filter. Messages that the old one passed over are not delivered.")
            # The server's answer is read back and checked, since old ones drop what they do not know.
            info, verb = await self._write(settings), "Updated" if info else "Created"
            logger.info("%s the consumer %s on stream %s.", verb, self.name, self.stream)
        self._accept(info)
        # Only at the start: a daemon that stopped over this would bring the deletion about.
        self._refuse(self._may_vanish(info))
        if (threshold := info.config.get("inactive_threshold")) and not dry_run:
            logger.warning(
                "The server deletes the consumer %s once we are down for %s (inactive_threshold). "
                "The stream keeps its messages for the next one.",
                self.name,
                _seconds(threshold),
            )
        return info

    def _loss_if_deleted(self) -> str | None:
        """Say how messages would be lost if the server deleted the consumer while we are down."""
        if self._stream_info.config.get("retention") == "interest":
            return "an interest stream drops the messages that no consumer waits for"
        wanted = self._config.consumer_management
        if wanted.mode != "bind_only" and wanted.deliver_policy != "all":
            return f"a new one would skip messages under deliver_policy {wanted.deliver_policy}"
        return None

    def _refuse_expiry_by_stream(self) -> None:
        """Refuse the stream's own limit. Even a consumer that is older than the limit takes it at its next update."""
        threshold = (self._stream_info.config.get("consumer_limits") or {}).get("inactive_threshold")
        if threshold and (loss := self._loss_if_deleted()):
            raise CustodyError(
                f"The stream {self.stream} has consumer_limits.inactive_threshold, so the server would delete the "
                f"consumer once we are down for {_seconds(threshold)}, and {loss}. Remove that limit."
            )

    def _may_vanish(self, info: ConsumerInfo) -> str | None:
        if not (loss := self._loss_if_deleted()):
            return None
        if threshold := info.config.get("inactive_threshold"):
            down = _seconds(threshold)
            return f"has inactive_threshold, so the server would delete it once we are down for {down}, and {loss}"
        if info.config.get("mem_storage") and self._stream_info.config.get("storage") != "memory":
            return f"has mem_storage, so a restart of the server would delete it, and {loss}"
        return None

    def _other_filter(self, info: ConsumerInfo) -> str | None:
        wanted = self._config.filters
        if info.filters == wanted:
            return None
        if not wanted:
            takes_it_as_it_is = self._config.consumer_management.mode == "bind_only" and not self._config.nats.subject
            if takes_it_as_it_is or self._stream_info.covered_by(info.filters):
                return None
        asked = ", ".join(wanted) or "the whole stream (see nats.subject)"
        return f"has filter_subject {', '.join(info.filters) or '>'}, but the config asks for {asked}"

    async def set_description(self, description: str) -> None:
        self._accept(await self._write({**self.info.config, "description": description}))

    def _fixed_settings(self) -> dict[str, Any]:
        deliver_policy = self._config.consumer_management.deliver_policy
        return {"durable_name": self.name, "ack_policy": "explicit", "deliver_policy": deliver_policy}

    def _changeable_settings(self) -> dict[str, Any]:
        wanted, filters = self._config.consumer_management, self._config.filters
        if not filters and wanted.deliver_policy == "last_per_subject":
            filters = [">"]
        return {
            "filter_subject": filters[0] if len(filters) == 1 else None,
            "filter_subjects": filters if len(filters) > 1 else None,
            "ack_wait": int(wanted.ack_wait_seconds * 1e9),
            "max_ack_pending": wanted.max_ack_pending,
            "max_deliver": -1,
            "backoff": None,
        }

    def _differs(self, info: ConsumerInfo) -> bool:
        if info.filters != self._config.filters or self._may_vanish(info):
            return True
        settings = self._changeable_settings().items()
        return any(info.config.get(key) != value for key, value in settings if not key.startswith("filter"))

    async def _write(self, settings: dict[str, Any]) -> ConsumerInfo:
        request = {"stream_name": self.stream, "config": {k: v for k, v in settings.items() if v is not None}}
        try:
            return ConsumerInfo(await self._connection.api(f"CONSUMER.CREATE.{self.stream}.{self.name}", request))
        except ApiError as error:
            limit = re.search(r"[0-9]+$", error.description) if error.code == _ACK_PENDING_ABOVE_LIMIT else None
            if limit and int(limit[0]) < settings["max_ack_pending"]:
                return await self._write({**settings, "max_ack_pending": int(limit[0])})
            advice = "Change consumer_management, or the stream's other consumers"
            raise CustodyError(f"Cannot set up the consumer {self.name}: {error.description}. {advice}.") from None

    def _accept(self, info: ConsumerInfo) -> None:
        self._refuse(_unsafe_setting(info) or self._other_filter(info))
        self.info = info

    def _refuse(self, problem: str | None) -> None:
        if problem:
            advice = "Fix it, name another consumer, or let consumer_management.mode `reconcile` try"
            if self._config.consumer_management.mode == "reconcile":
                advice = "Fix it, or name another consumer"
            raise CustodyError(f"The consumer {self.name} {problem}. {advice}.")

    async def refresh(self) -> ConsumerInfo:
        """Look the consumer up again. Raises CustodyError if it is gone or unsafe, NatsUnavailable if unknown."""
        asked_at, epoch = time.monotonic(), self._connection.epoch
        # A cluster that is still starting can say "not found" wrongly, so ask more than once.
        for wait in 0, 0.5, 1.5:
            await asyncio.sleep(wait)
            if info := await self.lookup():
                break
        else:
            raise self.deleted()
        if info.created != self.info.created:
            self.same_since_ns = time.time_ns()
        self._accept(info)
        self._seen_at, self._seen_epoch = asked_at, epoch
        return info

    def seen_within(self, seconds: float) -> bool:
        return self._seen_epoch == self._connection.epoch and time.monotonic() - self._seen_at < seconds

    def deleted(self) -> CustodyError:
        self._seen_epoch = -1
        return CustodyError(
            f"The consumer {self.name} or its stream {self.stream} was deleted while we were running. "
            "Start again once the stream exists; what is already stored will not be stored twice."
        )
