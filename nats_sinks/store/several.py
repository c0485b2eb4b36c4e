"""The other stores of a config, and reading on when one of them is out of reach."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nats_sinks.config.routing import DEFAULT_STORE
from nats_sinks.errors import CustodyError
from nats_sinks.store.plugins import open_store
from nats_sinks.store.store import Store
from nats_sinks.store.union import UnionStore


def named(store: Store, problem: object) -> str:
    return f"Store {store.config.store_name}: {problem}"


@contextmanager
def other_stores(store: Store) -> Iterator[list[Store]]:
    """Open the rest of the config's stores, to be checked as this one is. A replica stands for what it follows."""
    whole, own = store.config.whole, store.config.stands_for
    names = [] if isinstance(store, UnionStore) or not whole.stores else whole.store_names
    with ExitStack() as stack:
        others = [stack.enter_context(open_store(whole.for_store(name))) for name in names if name != own]
        for other in others:
            other.keys, other.is_copy = store.keys, store.is_copy and not store.config.is_replica
        yield others


def within_reach(store: Store) -> Store:
    """Return a union of those of its stores that answer and have a log, which names the others in `out_of_reach`."""
    if not isinstance(store, UnionStore):
        return store
    members, problems = [], []
    for member in store.members:
        try:
            member.require_logs()
            members.append(member)
        except (CustodyError, OSError) as error:
            problems.append(named(member, error))
    if not members:
        raise CustodyError("\n".join(problems))
    union = UnionStore(store.config, members)
    union.keys, union.is_copy, union.out_of_reach = store.keys, store.is_copy, [*store.out_of_reach, *problems]
    return union


def require_every_store(store: Store) -> None:
    """Refuse, within `despite_outages`, to do what must not rest on a partial answer."""
    if store.out_of_reach:
        raise CustodyError("Nothing was done. Bring every store back, or name one with --store.")


@contextmanager
def despite_outages(store: Store) -> Iterator[Store]:
    """Yield what is within reach. If that is not all, the end of the block raises, and names the rest."""
    reached = within_reach(store)
    partial = ["The answer is partial, as not every store could be read.", *reached.out_of_reach]
    try:
        yield reached
    except CustodyError as error:  # "No such record" may well be wrong.
        if not reached.out_of_reach:
            raise
        partial.insert(0, str(error))
    except SystemExit:
        if not reached.out_of_reach:
            raise
    if reached.out_of_reach:
        raise CustodyError("\n".join(partial))


@contextmanager
def with_the_others(store: Store) -> Iterator[Store]:
    """Yield all the stores of the config that are within reach, also if this one was opened alone."""
    with other_stores(store) as others:
        if not others:
            yield store
            return
        store.require_logs()
        members = sorted([store, *others], key=lambda each: each.config.stands_for != DEFAULT_STORE)
        union = UnionStore(store.config.whole, members)
        union.keys = store.keys
        yield within_reach(union)
