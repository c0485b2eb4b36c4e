"""Runs the daemon as a whole process: signals, endpoints, systemd, and the interpreter's settings."""

import asyncio
import ctypes
import gc
import os
import signal
import sys
from contextlib import AbstractContextManager, nullcontext, suppress

import uvloop

from nats_sinks.config.model import Config
from nats_sinks.daemon.health import Health, source_id
from nats_sinks.daemon.observer import Observer
from nats_sinks.daemon.runner import Runner
from nats_sinks.daemon.systemd import SystemdNotifier
from nats_sinks.daemon.workers import usable_cores


def _keep_freed_memory() -> None:
    """Keep glibc from returning each batch's buffers to the kernel, since faulting them in again is slow."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    with suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 64 * 2**20)
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(arena_max, 1)  # So that threads reuse what the other has freed.


def serve(config: Config, *, drain: bool) -> None:
    _keep_freed_memory()
    health = Health(source_id(config))
    observers: list[Observer] = [health]
    if address := os.environ.get("NOTIFY_SOCKET"):
        observers.append(SystemdNotifier(address, health))
    endpoints: AbstractContextManager[object] = nullcontext()
    if config.metrics.enabled:
        from nats_sinks.daemon.endpoints import serving
        from nats_sinks.daemon.metrics import Metrics

        observers.append(metrics := Metrics(config.metrics, health))
        endpoints = serving(config.metrics, metrics.registry, health)
    gc.freeze()  # Or our collections would copy every page that we share with the helper processes.
    fork = config.delivery.helper_process and sys.platform == "linux" and usable_cores() > 1
    runner = Runner(config, observers=observers, fork=fork)
    with endpoints:  # Its thread starts after the fork.
        uvloop.run(_run(runner, drain))


async def _run(runner: Runner, drain: bool) -> None:
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, runner.stop)
    gc.freeze()  # What start-up made lives for ever, so no collection need walk it.
    # The sink's thread waits this long for the interpreter after each system call. The default is 5 ms.
    sys.setswitchinterval(0.001)
    await runner.run(drain=drain)
