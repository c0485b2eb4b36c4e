"""The options by which every command picks records."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.selection import STATUSES, Selection, checked_field, checked_path
from nats_sinks.cli.options import SUBJECT, TEXT, TIME, Command, Parsed
from nats_sinks.store.store import Store

_PATHS = "a lineage field, metadata.a.b, body.a.b, header.Name, classification, priority, label or status"


def _moment(text: str) -> int:
    at_ns: int = TIME.convert(text, None, None)
    if abs(at_ns) >= 2**63:  # No command could print it, and a hold would keep it for ever.
        raise ValueError
    return at_ns


def _unambiguous_moment(text: str) -> int:
    if minutes := re.fullmatch(r"([0-9.]+)\s*m", text.strip(), flags=re.IGNORECASE):
        number = minutes[1]
        raise click.BadParameter(f"`m` is ambiguous: write {number}min for minutes, or {number}mo for months.")
    return _moment(text)


_SUBJECT = Parsed("subject", lambda text: SUBJECT.convert(text.encode().decode(), None, None), "a subject in UTF-8")
_TIME = Parsed("time", _moment, "an age of less than 300 years")
_UNAMBIGUOUS_TIME = Parsed("time", _unambiguous_moment, "an age of less than 300 years")


def _options(time: Parsed) -> list[Callable[[Command], Command]]:
    return [
        click.option("--where", type=TEXT, multiple=True, metavar="PATH=VALUE", help=f"PATH is {_PATHS}. Repeatable."),
        click.option("--field", type=TEXT, help="With --value: the same as --where FIELD=VALUE."),
        click.option("--value", "values", type=TEXT, multiple=True, help="Repeat it for any of several."),
        click.option("--subject", "subjects", type=_SUBJECT, multiple=True, help="With NATS wildcards. Repeatable."),
        click.option(
            "--since", type=time, help="From this time on: ISO 8601 (UTC if it has no zone), or an age like 2h."
        ),
        click.option("--until", type=time, help="Before this time."),
        click.option(
            "--time",
            "clock",
            type=click.Choice(["created", "jetstream", "stored"], case_sensitive=False),
            default="created",
            show_default=True,
            help="The time that --since and --until test. `created` is the publisher's, else JetStream's.",
        ),
    ]


with_scan = click.option("--scan", is_flag=True, help="Read every record, and trust no index.")


def with_selection(function: Command) -> Command:
    """Add the options that select records, and pass `selection`. It goes below `with_store`."""
    return _with_selection(function, is_binding=False)


def with_binding_selection(function: Command) -> Command:
    """Do as `with_selection` for a command that decides what is kept. It refuses `6m` and empty values."""
    return _with_selection(function, is_binding=True)


def _with_selection(function: Command, *, is_binding: bool) -> Command:
    @wraps(function)
    def command(
        store: Store,
        *,
        where: tuple[str, ...],
        field: str | None,
        values: tuple[str, ...],
        subjects: tuple[str, ...],
        since: int | None,
        until: int | None,
        clock: Any,
        **options: Any,
    ) -> None:
        if (field is None) != (not values):
            raise click.UsageError("Give --field and --value together.")
        if since is not None and until is not None and since > until:
            raise click.UsageError("--since is after --until. Swap them.")
        selection = Selection({}, tuple(dict.fromkeys(subjects)), since, until, clock)
        if field is not None:
            selection = _narrowed(selection, store, "--field", field, values)
        for condition in where:
            path, equals, value = condition.partition("=")
            if not equals:
                raise click.BadParameter("write it as PATH=VALUE, such as track_id=TRACK-9001.", param_hint="--where")
            selection = _narrowed(selection, store, "--where", path, (value,))
        for path, wanted in selection.where.items() if is_binding else ():
            if not all(map(str.strip, wanted)):
                raise click.UsageError(f"A value for {path} is empty. Is a shell variable not set?")
        function(store, selection=selection, **options)

    for option in reversed(_options(_UNAMBIGUOUS_TIME if is_binding else _TIME)):
        command = option(command)  # type: ignore[assignment]
    return command


def _narrowed(selection: Selection, store: Store, option: str, path: str, values: tuple[str, ...]) -> Selection:
    checked = checked_field if option == "--field" else checked_path
    try:
        path = checked(path, lambda: ReaderKeys(store.config).rules.fields)
    except ValueError as error:
        raise click.BadParameter(f"the field {error}.", param_hint=option) from None
    if path in ("status", "reason"):
        values = tuple(value.strip().lower() for value in values)
    if path == "status" and not set(values) <= set(STATUSES):
        raise click.BadParameter(f"a status is one of {', '.join(STATUSES)}.", param_hint=option)
    return selection.narrowed(path, values)
