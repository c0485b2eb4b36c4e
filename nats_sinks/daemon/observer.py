"""What the daemon tells those who watch it. Logs and metrics both hang on these events."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nats_sinks.audit.followers import Lag
from nats_sinks.audit.witnessing.entries import Standing
from nats_sinks.common.ranges import Range
from nats_sinks.records.batch import Batch
from nats_sinks.store.contract import Outcome
from nats_sinks.store.storage import UploadLag


class Pulse(NamedTuple):
    connected: bool
    pending: int
    """Messages that the consumer has not delivered yet."""
    unacknowledged: int
    busy_seconds: float
    """How long the sink has been in its current call."""


class SourceState(NamedTuple):
    backlog: int
    lag_seconds: float
    """The age of the oldest message that waits, or a little more."""
    limit_share: float
    """How much of the stream's tightest limit that message has used. At 1 it is evicted."""
    written: int


class Observer:
    """Called on the event loop, once a batch. Override what you need, and return quickly."""

    def started(self, source: str, destination: str) -> None: ...

    def fetched(self, count: int) -> None: ...

    def committed(self, batch: Batch, outcomes: Mapping[int, Outcome], seconds: float) -> None:
        """`outcomes` has every record that was not simply stored, by position."""

    def acked(self, batch: Batch) -> None: ...

    def dead_lettered(self, count: int) -> None: ...

    def holding(self, what: str, error: BaseException) -> None:
        """An attempt to use a destination, such as `store`, `store NAME` or `dlq`, failed and will be repeated."""

    def resumed(self, what: str) -> None: ...

    def gap(self, stream: str, sequences: list[Range], *, exact: bool) -> None: ...

    def stream_replaced(self, stream: str, why: str) -> None:
        """The stream was recreated or restored, so what it held beyond our last record is not known."""

    def healed(self, stream: str, sequences: list[Range]) -> None:
        """Messages that the consumer had passed, and that no log had, were fetched and stored."""

    def unaccepted_losses(self, count: int) -> None:
        """How many messages are or may be lost, over all runs and workers, that nobody has accepted."""

    def source(self, name: str, state: SourceState) -> None:
        """Every two seconds, for each source."""

    def follower(self, lag: Lag) -> None:
        """Each second, for each follower of the config."""

    def witnessed(self, store: str, standing: Standing, *, rollback: bool) -> None:
        """As the logs grow, for each store and each witness or timestamp authority."""

    def space(self, used_bytes: int, free_bytes: int) -> None:
        """What a file store takes on its disk, and what is left there."""

    def upload_lags(self, lags: list[UploadLag]) -> None:
        """How far each cold tier is behind."""

    def pulse(self, pulse: Pulse) -> None:
        """Twice a second, for as long as the event loop turns."""

    def stopping(self) -> None: ...

    def stopped(self) -> None: ...


class Observers(Observer):
    """Passes each event on to several."""

    def __init__(self, *observers: Observer) -> None:
        for event in vars(Observer):
            if not event.startswith("_"):
                setattr(self, event, _calling_all([getattr(observer, event) for observer in observers]))


def _calling_all(handlers: list[Callable[..., None]]) -> Callable[..., None]:
    def call(*arguments: Any, **keywords: Any) -> None:
        for handler in handlers:
            handler(*arguments, **keywords)

    return call
