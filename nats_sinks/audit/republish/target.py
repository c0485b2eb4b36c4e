"""Where messages are published again: checked before the first is sent, and then paced."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nats_sinks.audit.republish.headers import HeaderFilter
from nats_sinks.common import subjects
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError, CustodyError, Denied
from nats_sinks.jetstream.blocking import BlockingConnection
from nats_sinks.jetstream.publisher import Message, publish_for_receipts, publish_to_subscribers
from nats_sinks.jetstream.streams import StreamNotFound, stream_info
from nats_sinks.records.envelope import Delivery

# The server hangs up on a protocol line above 4,096 bytes, and white space would end the subject early.
_SENDABLE_SUBJECT = re.compile(rb"[^ \t\r\n]{1,3900}")
_MAX_STEP = 500
_MAX_STEP_BYTES = 2**22
_STEPS_A_SECOND = 20
_MAX_NAMES = 20


class _OwnSource(NamedTuple):
    name: str
    filters: list[str]
    stream_subjects: list[str]

    def takes(self, subject: str) -> bool:
        both = self.filters, self.stream_subjects
        return all(any(subjects.matches(pattern, subject) for pattern in patterns) for patterns in both)


class Target:
    def __init__(
        self, config: Config, nats: BlockingConnection, prefix: str, *, allow_loop: bool, keep_ids: bool
    ) -> None:
        self._nats, self._prefix, self._headers = nats, prefix, HeaderFilter(config, keep_ids=keep_ids)
        self._own = [] if allow_loop else [self._own_source(each) for each in config.whole.by_source()]
        self.has_stream = self._is_kept()
        """If not, only subscribers get the messages, and nothing confirms them."""
        self.published = 0
        self.repeats = 0
        """Messages that the stream dropped, since it had seen their id."""
        self.dropped_headers: Counter[str] = Counter()

    def _own_source(self, config: Config) -> _OwnSource:
        """Where the server cannot say what a stream takes, it may be anything."""
        try:
            stream = self._nats.run(stream_info(self._nats.connection, config.nats.stream))
        except Denied, StreamNotFound:
            return _OwnSource(config.source_name, config.filters or [">"], [">"])
        if stream.config.get("subject_transform"):  # The filter then tests another subject than the one we send.
            return _OwnSource(config.source_name, [">"], stream.config.get("subjects") or [">"])
        return _OwnSource(config.source_name, config.filters or [">"], stream.subjects or [">"])

    def _is_kept(self) -> bool:
        try:
            answer = self._nats.run(self._nats.connection.api("STREAM.NAMES", {"subject": f"{self._prefix}.>"}))
        except Denied:
            return True
        return bool(answer.get("streams"))

    def _prepared(self, original: Delivery) -> tuple[Message, list[str]]:
        headers, dropped = self._headers.apply(original.headers)
        message = Message(b"%b.%b" % (self._prefix.encode(), original.subject), headers, original.body)
        name, subject = f"{original.stream} #{original.stream_sequence}", message.subject.decode(errors="replace")
        if not _SENDABLE_SUBJECT.fullmatch(message.subject):
            raise CustodyError(f"The subject of {name} is too long or malformed. Leave it out of the selection.")
        if subject.startswith(f"{self._nats.connection.api_prefix}."):
            raise ConfigError(f"{name} would be a request to JetStream's API. Give --to another prefix.")
        if (size := len(headers) + len(original.body)) > (limit := self._nats.connection.max_payload):
            raise CustodyError(f"{name} has {size:,} bytes, above the server's max_payload of {limit:,}. Raise that.")
        for source in self._own:
            if source.takes(subject):
                raise ConfigError(
                    f"Our own consumer {source.name} would get {name} again, in a loop. "
                    "Give --to a prefix outside its filter, or add --allow-loop."
                )
        return message, dropped

    def check(self, messages: Iterable[Delivery]) -> int:
        """Count the messages, and raise if one could not be sent. It sends none."""
        count = 0
        for count, original in enumerate(messages, 1):
            message, dropped = self._prepared(original)
            for name in dropped:
                is_listed = name in self.dropped_headers or len(self.dropped_headers) < _MAX_NAMES
                self.dropped_headers[name if is_listed else "others"] += 1
            if count == 1 and not self._nats.run(
                self._nats.connection.may_publish(message.subject.decode(errors="replace"))
            ):
                raise Denied(f"This NATS login may not publish under {self._prefix}: grant {self._prefix}.>")
        return count

    def publish(self, messages: Iterable[Delivery], rate: float) -> None:
        """Publish in order. Time that was lost is not made up for, since that would be a burst."""
        due = time.monotonic()
        for step in self._steps(messages, min(_MAX_STEP, rate / _STEPS_A_SECOND)):
            time.sleep(max(0, due - time.monotonic()))
            due = time.monotonic() + len(step) / rate
            if self.has_stream:
                receipts = self._nats.run(publish_for_receipts(self._nats.connection, step))
                repeats = sum(bool(receipt.get("duplicate")) for receipt in receipts)
            else:
                self._nats.run(publish_to_subscribers(self._nats.connection, step))
                repeats = 0
            self.published += len(step) - repeats
            self.repeats += repeats

    def _steps(self, messages: Iterable[Delivery], most: float) -> Iterator[list[Message]]:
        step: list[Message] = []
        size = 0
        for original in messages:
            step.append(self._prepared(original)[0])
            size += len(original.headers) + len(original.body)
            if len(step) >= most or size >= _MAX_STEP_BYTES:
                yield step
                step, size = [], 0
        if step:
            yield step
