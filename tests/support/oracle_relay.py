"""A proxy that gives the rig two habits of an Oracle Database: it answers a break, and it commits at logoff.

It can also demand Native Network Encryption, and change the code of an error.
"""

import re
from contextlib import suppress

from tests.support.proxy import Proxy

_ACCEPT_PACKET, _MARKER_PACKET = 2, 12
_ACCEPT_FLAGS, _ENCRYPTION_REQUIRED = 22, 0x10
_BREAK, _RESET = b"\1", b"\2"
_COMMIT = b"\x0e"
# A call without arguments ends its packet: 3, its function code, a sequence number and perhaps a token.
_LOGOFF = re.compile(rb"\x03(\x09).\x00?\Z", re.DOTALL)
ROLLBACK = re.compile(rb"\x03\x0f.\x00?\Z", re.DOTALL)


class OracleRelay(Proxy):
    def __init__(self, target_port):
        super().__init__(target_port)
        self.logoffs = 0
        self.requests = []
        self.requires_encryption = False
        self.error_codes = {}
        """The ORA code to send in place of each of these."""
        self._late = []

    @property
    def open_connections(self):
        return len(self._open)

    def time_out(self, pattern, *, arrives=True):
        """Once, after any set earlier: answer a request that matches only when the driver breaks off the call.

        Unless it `arrives`, the server never gets the request, as if the break had undone it.
        """
        self._late.append((re.compile(pattern), arrives))

    def _pass_requests(self, connection):
        with suppress(OSError):
            while data := connection.client.recv(2**16):
                self.requests.append(data)
                if len(data) == 11 and data[4] == _MARKER_PACKET and connection.loses_reply:
                    self._answer_marker(connection, data)
                    continue
                if self._late and self._late[0][0].search(data):
                    connection.loses_reply = True
                    _, arrives = self._late.pop(0)
                    if not arrives:
                        continue
                if logoff := _LOGOFF.search(data):
                    self.logoffs += 1
                    data = data[: logoff.start(1)] + _COMMIT + data[logoff.end(1) :]
                connection.server.sendall(data)
        connection.cut()

    def _answer_marker(self, connection, marker):
        if marker.endswith(_RESET):
            connection.loses_reply = False
            # The driver discards the packet after the reset unread, so the last reply can stand for ORA-01013.
            connection.client.sendall(marker + connection.last_reply)
            self.tripped.set()
        else:
            connection.client.sendall(marker[:-1] + _BREAK)

    def _pass_replies(self, connection):
        with suppress(OSError):
            while data := connection.server.recv(2**16):
                self._flowing.wait()
                connection.last_reply = data
                if not connection.loses_reply:
                    connection.client.sendall(self._changed(data))
        connection.cut()

    def _changed(self, reply):
        if self.requires_encryption and reply[4] == _ACCEPT_PACKET:
            reply = bytearray(reply)
            reply[_ACCEPT_FLAGS] |= _ENCRYPTION_REQUIRED
        for old, new in self.error_codes.items():
            if b"ORA-%05d" % old in reply:
                reply = reply.replace(b"ORA-%05d" % old, b"ORA-%05d" % new)
                reply = reply.replace(b"\2" + old.to_bytes(2), b"\2" + new.to_bytes(2))
        return reply
