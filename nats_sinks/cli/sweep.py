"""Runs a command in one store after another, for one JSON document and one exit code."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from nats_sinks.cli.output import print_json, say
from nats_sinks.errors import CustodyError
from nats_sinks.store.several import named
from nats_sinks.store.store import Store

Document = dict[str, Any]
Emit = Callable[[Document], None]
Work = Callable[[Store, Emit], None]
"""The command for one store. It gives its JSON to `Emit`, and fails by CustodyError or SystemExit."""


class Sweep:
    """With one store it adds nothing: the work prints and fails as it would alone."""

    def __init__(self, store: Store, *, as_json: bool = False, stores: Sequence[Store] | None = None) -> None:
        """`stores` are those of its members that are meant."""
        self.is_several, self._as_json = len(store.members) > 1, as_json
        self.sound = list(store.members if stores is None else stores)
        """Those in which nothing has failed so far."""
        self._documents: dict[str, Document] = {each.config.store_name: {} for each in self.sound}
        self._codes: dict[str, int] = {}
        self._errors: list[str] = []

    def run(self, work: Work, *, headings: bool = True) -> None:
        if not self.is_several:
            work(self.sound[0], print_json)
            return
        for store in self.sound:
            name = store.config.store_name
            if headings and not self._as_json:
                say(f"Store {name}, {store.describe()}:")
            try:
                work(store, partial(self._documents.__setitem__, name))
            except SystemExit as end:
                if end.code:
                    self._codes[name] = 1
            except BrokenPipeError:
                raise
            except (CustodyError, OSError) as error:
                self._codes[name] = getattr(error, "exit_code", 1)
                self._documents[name] |= {"error": str(error)}
                self._errors.append(named(store, error))
                if headings and not self._as_json:
                    say("FAILED: see the error at the end.", color="red")
        self.sound = [store for store in self.sound if store.config.store_name not in self._codes]

    def fail(self, problem: str) -> None:
        """Note a fault that is no single store's."""
        self._errors.append(problem)

    def print_document(self, **instead: Any) -> None:
        """Print the stores' documents added up, with each under `stores`."""
        if self.is_several and self._as_json:
            own = {name: msgspec.to_builtins(each) for name, each in self._documents.items()}
            verdict = {"ok": not (self._codes or self._errors), "errors": self._errors}
            stores = {name: each | {"ok": name not in self._codes} for name, each in own.items()}
            total = {key: value for key, value in _added_up(own).items() if key != "error"}
            print_json(total | instead | verdict | {"stores": stores})

    def end(self) -> None:
        """Fail if anything did. That is a usage error only if all that failed is."""
        if self._codes or self._errors:
            unexplained = [name for name in self._codes if "error" not in self._documents[name]]
            error = CustodyError("\n".join([*self._errors, *(f"Store {name} failed." for name in unexplained)]))
            error.exit_code = min(self._codes.values(), default=1)
            raise error


def in_each_store(store: Store, work: Work, *, as_json: bool = False) -> None:
    sweep = Sweep(store, as_json=as_json)
    sweep.run(work)
    sweep.print_document()
    sweep.end()


def _added_up(documents: dict[str, Document]) -> Document:
    """Sum the counts, join the lists, and take the earliest of the times."""
    total: Document = {}
    for key in dict.fromkeys(key for document in documents.values() for key in document):
        values = {name: each[key] for name, each in documents.items() if each.get(key) is not None}
        first = next(iter(values.values()), None)
        if isinstance(first, bool):
            total[key] = any(values.values())
        elif isinstance(first, int):
            total[key] = min(values.values()) if key.endswith("_ns") else sum(values.values())
        elif isinstance(first, dict):
            total[key] = _added_up(values)
        elif isinstance(first, list | tuple):
            total[key] = [
                item | {"store": name} if isinstance(item, dict) else item for name in values for item in values[name]
            ]
        else:
            total[key] = first
    return total
