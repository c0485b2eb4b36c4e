"""What the daemon must be allowed to do, and which of it the server denies.

ACKs, pulls and subscriptions have no answer. A denial comes as an error on the connection, and a grant as nothing.
"""

from typing import NamedTuple

from nats_sinks.common import subjects
from nats_sinks.errors import Denied
from nats_sinks.jetstream.connection import Connection


class Permission(NamedTuple):
    pattern: str
    """The subjects, as a server's config would name them."""
    purpose: str
    subscribe: bool = False
    example: str | None = None
    """A subject to try, if `pattern` has wildcards."""

    def __str__(self) -> str:
        return f"{'subscribe' if self.subscribe else 'publish'} to {self.pattern}"


class PermissionsLacking(Denied):
    def __init__(self, connection: Connection, permissions: list[Permission]) -> None:
        self.permissions = permissions
        named = " and ".join(f"{each} ({each.purpose})" for each in permissions)
        super().__init__(f"NATS at {connection.address} reported a permissions violation for {named}: grant that.")


def to_receive(connection: Connection) -> Permission:
    prefix = connection.inbox_prefix
    return Permission(f"{prefix}.*.*", "to receive", subscribe=True, example=f"{prefix}.probe.*")


def to_ack(connection: Connection) -> Permission:
    prefix = f"$JS.ACK.{connection.config.stream}.{connection.config.consumer}"
    return Permission(f"{prefix}.>", "to acknowledge", example=f"{prefix}.1.0.0.0.0")


def on_consumer(connection: Connection, operation: str, purpose: str) -> Permission:
    config = connection.config
    return Permission(f"{connection.api_prefix}.CONSUMER.{operation}.{config.stream}.{config.consumer}", purpose)


def to_pull(connection: Connection) -> Permission:
    return on_consumer(connection, "MSG.NEXT", "to pull")


def to_get_messages(connection: Connection, stream: str, purpose: str) -> Permission:
    return Permission(f"{connection.api_prefix}.STREAM.MSG.GET.{stream}", purpose)


async def is_granted(connection: Connection, permission: Permission) -> bool:
    """Ask the server, without using the permission."""
    ask = connection.may_subscribe if permission.subscribe else connection.may_publish
    return await ask(permission.example or permission.pattern)


async def require(connection: Connection, *permissions: Permission) -> None:
    if lacking := [each for each in permissions if not await is_granted(connection, each)]:
        raise PermissionsLacking(connection, lacking)


class PermissionWatch:
    """Notes denials of what keeps messages moving, and finds out when they end."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._needed = [to_pull(connection), on_consumer(connection, "INFO", "to look up the consumer")]
        self._denied: set[Permission] = set()
        self._denied_ack: Permission | None = None
        self.ack_denials = 0
        self.last_ack = b""
        """The subject of a recent ACK. The server's errors reach us in lower case, so they cannot supply one."""
        connection.on_denied_publish = self._note

    def also_watch(self, permission: Permission) -> None:
        self._needed.append(permission)

    @property
    def acks_denied(self) -> bool:
        return self._denied_ack is not None

    def _note(self, subject: str) -> bool:
        """Return whether the subject, which is in lower case, is one that we watch."""
        if subject.startswith("$js.ack.") and self.last_ack:
            self.ack_denials += 1
            self._denied_ack = self._denied_ack or self._ack_permission(self.last_ack.decode())
            return True
        denied = [each for each in self._needed if subjects.matches(each.pattern.lower(), subject)]
        self._denied.update(denied)
        return bool(denied)

    def _ack_permission(self, subject: str) -> Permission:
        permission = to_ack(self._connection)._replace(example=subject)
        if subjects.matches(permission.pattern, subject):
            return permission
        # The longer form, with a domain and an account.
        return permission._replace(pattern=permission.pattern.replace("$JS.ACK.", "$JS.ACK.*.*.", 1))

    @property
    def lacking(self) -> list[Permission]:
        lacking = [each for each in self._needed if each in self._denied]
        if self._denied_ack:
            lacking.append(self._denied_ack)
        if self._connection.inbox_denied:
            lacking.append(to_receive(self._connection))
        return lacking

    async def try_again(self) -> None:
        """Forget each denial that has ended. Raises NatsUnavailable if the server cannot be asked."""
        if self._connection.inbox_denied:
            await self._connection.subscribe_again()
        for permission in list(self._denied):
            if await is_granted(self._connection, permission):
                self._denied.discard(permission)
        if self._denied_ack and await is_granted(self._connection, self._denied_ack):
            self._denied_ack = None
