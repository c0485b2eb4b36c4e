"""Runs the daemon as a whole process: signals, endpoints, systemd, and the interpreter's settings."""

import asyncio
import ctypes
import gc
import logging
import os
import signal
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import uvloop

from nats_sinks.common.cores import usable_cores
from nats_sinks.config.model import Config
from nats_sinks.daemon import reload
from nats_sinks.daemon.health import Health, source_id
from nats_sinks.daemon.observer import Observer
from nats_sinks.daemon.runner import Runner
from nats_sinks.daemon.systemd import SystemdNotifier
lazy from nats_sinks.daemon.endpoints import serving
lazy from nats_sinks.daemon.metrics import Metrics

_HANDLED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

logger = logging.getLogger(__name__)


def _keep_freed_memory() -> None:
    """Keep glibc from returning each batch's buffers to the kernel, since faulting them in again is slow."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    with suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 64 * 2**20)
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(arena_max, 1)  # So that threads reuse what the other has freed.


def serve(config: Config, config_file: Path, *, drain: bool) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # Until it has its handler.
    _keep_freed_memory()
    health = Health(source_id(config))
    observers: list[Observer] = [health]
    notifier = SystemdNotifier(address, health) if (address := os.environ.get("NOTIFY_SOCKET")) else None
    if notifier:
        observers.append(notifier)
    endpoints: AbstractContextManager[object] = nullcontext()
    if config.metrics.enabled:
        observers.append(metrics := Metrics(config.metrics, health))
        endpoints = serving(config.metrics, metrics.registry, health)
    gc.freeze()  # Or our collections would copy every page that we share with the helper processes.
    fork = config.delivery.helper_process and sys.platform == "linux" and usable_cores() > 1
    runner = Runner(config, observers=observers, fork=fork)
    signals = _Signals(runner, config_file, config.metrics.listen if config.metrics.enabled else "", notifier)
    with endpoints:  # Its thread starts after the fork.
        uvloop.run(_run(runner, signals, drain))
    if signals.is_to_reload:
        reload.start_anew()


class _Signals:
    def __init__(self, runner: Runner, config_file: Path, listening_on: str, notifier: SystemdNotifier | None) -> None:
        self._runner, self._config_file, self._listening_on, self._notifier = (
            runner,
            config_file,
            listening_on,
            notifier,
        )
        self._asked = asyncio.Event()
        self._is_stopping = self.is_to_reload = False

    def listen(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGHUP, self._asked.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)

    def _stop(self) -> None:
        self._is_stopping, self.is_to_reload = True, False
        self._runner.stop()

    async def reload_when_asked(self) -> None:
        while True:
            await self._asked.wait()
            self._asked.clear()
            logger.info("Checking %s, to reload it.", self._config_file)
            if await reload.is_usable(self._config_file, self._listening_on) and not self._is_stopping:
                logger.info("Reloading.")
                self.is_to_reload = True
                if self._notifier:
                    self._notifier.is_reloading = True
                return self._runner.stop()


async def _run(runner: Runner, signals: _Signals, drain: bool) -> None:
    signals.listen()
    gc.freeze()  # What start-up made lives for ever, so no collection need walk it.
    # The sink's thread waits this long for the interpreter after each system call. The default is 5 ms.
    sys.setswitchinterval(0.001)
    reloading = asyncio.create_task(signals.reload_when_asked())
    try:
        await runner.run(drain=drain)
    finally:
        reloading.cancel()
    if signals.is_to_reload:
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
