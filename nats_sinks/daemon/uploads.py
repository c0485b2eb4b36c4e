"""Runs each store's cold tier beside the daemon."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

from nats_sinks.common.call_thread import CallThread
from nats_sinks.config.routing import DEFAULT_STORE
from nats_sinks.daemon.observer import Observer
from nats_sinks.daemon.outlet import Outlet, retrier_for
from nats_sinks.daemon.tasks import all_of
from nats_sinks.errors import CustodyError, LeftBehind, StoreUnavailable
from nats_sinks.store.cold import ColdTier
from nats_sinks.store.log import Log

_POLL_SECONDS = 1.0
_LAG_SECONDS = 2.0
_PATIENCE_SECONDS = 8.0


class _Uploader(NamedTuple):
    outlet: Outlet
    log: Log
    tier: ColdTier
    thread: CallThread

    async def keep_up(self) -> None:
        await self.outlet.opened.wait()
        while True:
            await self.thread.until_done(self.tier.catch_up)
            await asyncio.sleep(_POLL_SECONDS)

    async def archive(self) -> None:
        thread, deadline = CallThread("archive", self.thread.retrier), time.monotonic() + _PATIENCE_SECONDS
        try:
            while True:
                try:
                    return (await thread.once(self.log.archive)).require_complete()
                except StoreUnavailable:
                    if time.monotonic() > deadline:
                        raise
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            await thread.close(self.log.stop)


class Uploads:
    """It does nothing where no store has a cold tier."""

    def __init__(self, outlets: Sequence[Outlet], observer: Observer) -> None:
        self._observer = observer
        self._uploaders = []
        for outlet in outlets:
            if outlet.store and (tier := outlet.store.make_cold_tier()):
                name = outlet.config.store_name
                what = "uploads" if name == DEFAULT_STORE else f"uploads of {name}"
                thread = CallThread(what, retrier_for(what, outlet.config, observer))
                self._uploaders.append(_Uploader(outlet, outlet.store.log, tier, thread))

    async def keep_up(self) -> None:
        if self._uploaders:
            await all_of(self._measure_lag(), *(each.keep_up() for each in self._uploaders))

    async def _measure_lag(self) -> None:
        while True:
            lags = [await each.outlet.thread.until_done(each.log.storage.upload_lag) for each in self._uploaders]
            self._observer.upload_lags(list(filter(None, lags)))
            await asyncio.sleep(_LAG_SECONDS)

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            for each in self._uploaders:
                each.tier.stop()
                stack.push_async_callback(each.thread.close, each.tier.stop)

    async def archive(self) -> None:
        """Seal and upload all that the stopped daemon has written. Raises if a bucket stays out of reach."""
        faults = []
        for each in self._uploaders:
            try:
                await each.archive()
            except CustodyError as error:
                faults.append(f"All messages are stored, but not all are uploaded. {error}")
        if faults:
            raise LeftBehind("\n".join(faults))
