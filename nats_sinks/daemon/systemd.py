"""The sd_notify protocol: readiness, a status line and the watchdog."""

import re
import socket
import time
from contextlib import suppress

from nats_sinks.daemon.health import Health
from nats_sinks.daemon.observer import Observer, Pulse


class SystemdNotifier(Observer):
    def __init__(self, address: str, health: Health) -> None:
        self.is_reloading = False
        self._address, self._health = re.sub("^@", "\0", address), health

    def _send(self, message: str) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.setblocking(False)
            link.sendto(message.encode(), self._address)

    def started(self, source: str, destination: str) -> None:
        self._send("READY=1")

    def holding(self, what: str, error: BaseException) -> None:
        """Report readiness during an outage too, or systemd would time the start out."""
        self._send("READY=1")

    def pulse(self, pulse: Pulse) -> None:
        report = self._health.report()
        lines = [f"STATUS={report['state']}, backlog {report['backlog']}, {report['messages_per_second']} messages/s"]
        if report["state"] != "stuck":
            lines.append("WATCHDOG=1")
        if report["state"] == "starting":  # An index rebuild can take minutes.
            lines.append("EXTEND_TIMEOUT_USEC=30000000")
        self._send("\n".join(lines))

    def stopping(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}" if self.is_reloading else "STOPPING=1")
