"""The options by which every command picks records."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.selection import STATUSES, Selection, checked_path
from nats_sinks.cli.options import SUBJECT, TEXT, TIME, Command
from nats_sinks.store.store import Store

_PATHS = "a lineage field, metadata.a.b, body.a.b, header.Name, classification, priority, label or status"
_OPTIONS: list[Callable[[Command], Command]] = [
    click.option("--where", type=TEXT, multiple=True, metavar="PATH=VALUE", help=f"PATH is {_PATHS}. Repeatable."),
    click.option("--field", help="With --value: the same as --where FIELD=VALUE."),
    click.option("--value", "values", type=TEXT, multiple=True, help="Repeat it for any of several."),
    click.option("--subject", "subjects", type=SUBJECT, multiple=True, help="With NATS wildcards. Repeatable."),
    click.option("--since", type=TIME, help="From this time on: ISO 8601 (UTC if it has no zone), or an age like 2h."),
    click.option("--until", type=TIME, help="Before this time."),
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
        function(store, selection=selection, **options)

    for option in reversed(_OPTIONS):
        command = option(command)  # type: ignore[assignment]
    return command


def _narrowed(selection: Selection, store: Store, option: str, path: str, values: tuple[str, ...]) -> Selection:
    try:
        path = checked_path(path, lambda: ReaderKeys(store.config).rules.fields)
    except ValueError as error:
        raise click.BadParameter(f"the field {error}.", param_hint=option) from None
    if path in ("status", "reason"):
        values = tuple(value.strip().lower() for value in values)
    if path == "status" and not set(values) <= set(STATUSES):
        raise click.BadParameter(f"a status is one of {', '.join(STATUSES)}.", param_hint=option)
    return selection.narrowed(path, values)
