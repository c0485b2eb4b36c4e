"""Watches for what only an operator can lift: a denied permission, or a paused consumer.

The daemon waits for that. A drain fails instead, since it would never end.
"""

import asyncio
import logging
from contextlib import suppress

from nats_sinks.config.model import Config
from nats_sinks.daemon.health import PERMISSIONS
from nats_sinks.daemon.observer import Observer
from nats_sinks.errors import CustodyError, NatsUnavailable
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.permissions import Permission, PermissionsLacking, PermissionWatch, to_get_messages

_LOOK_SECONDS = 0.1
_RETRY_SECONDS = 1.0

logger = logging.getLogger(__name__)


class Blockers:
    def __init__(self, connection: Connection, consumer: Consumer, config: Config, observer: Observer) -> None:
        self._connection, self._consumer, self._config, self._observer = connection, consumer, config, observer
        self.permissions = PermissionWatch(connection)

    async def watch(self, *, drain: bool) -> None:
        await (self._fail_at_first() if drain else self._report())

    async def _fail_at_first(self) -> None:
        # These two hold only some messages, and so leave a daemon ready.
        if subject := self._config.dead_letter.active_subject:
            self.permissions.also_watch(Permission(subject, "for dead letters"))
        if artifacts := self._config.artifacts:
            self.permissions.also_watch(to_get_messages(self._connection, f"OBJ_{artifacts.bucket}", "for artifacts"))
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if lacking := self.permissions.lacking:
                raise PermissionsLacking(self._connection, lacking)
            if pause := self._consumer.info.describe_pause():
                raise CustodyError(pause)

    async def _report(self) -> None:
        told_pause = None
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self._wait_for_permissions()
            if (pause := self._consumer.info.describe_pause()) and pause != told_pause:
                logger.warning("%s", pause)
            told_pause = pause

    async def _wait_for_permissions(self) -> None:
        if not self.permissions.lacking:
            return
        while lacking := self.permissions.lacking:
            self._observer.holding(PERMISSIONS, PermissionsLacking(self._connection, lacking))
            await asyncio.sleep(_RETRY_SECONDS)
            with suppress(NatsUnavailable):
                await self.permissions.try_again()
        self._observer.resumed(PERMISSIONS)
