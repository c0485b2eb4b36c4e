"""What `package`, `republish` and `erase` share: entering themselves in the log, or saying that they could not."""

from collections.abc import Mapping

import click
from msgspec.structs import replace

from nats_sinks.audit import actions
from nats_sinks.cli.options import WORDS, Command
from nats_sinks.cli.output import say
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Notice
from nats_sinks.store.store import Store


def with_grounds(function: Command) -> Command:
    function = click.option("--reason", type=WORDS, help="For the log: such as the number of the case.")(function)
    return click.option("--authority", type=WORDS, help="For the log: who or what orders this.")(function)


def enter(store: Store, notice: Notice, count: int) -> str | None:
    """Enter an action on so many records in one store. Returns the entry's name, if there is one."""
    try:
        ref = actions.enter(store, replace(notice, data=notice.data | {"count": count}))
    except (CustodyError, OSError) as error:
        say(f"Not entered in the log of {store.describe()}, which cannot be written. {error}", color="yellow", err=True)
        return None
    say(f"Entered in the log as {ref}.", err=True)
    return str(ref)


def enter_in_each(store: Store, notice: Notice, counts_by_log: Mapping[str, int]) -> list[str]:
    """Enter an action in each store that was searched, with the count of its own records."""
    entered = (
        enter(member, notice, sum(counts_by_log.get(log, 0) for log in member.storage.logs()))
        for member in store.members
    )
    return list(filter(None, entered))
