"""Finds sinks by their entry points. The built-in ones register just as other people's do."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from nats_sinks.common.text import printable
from nats_sinks.errors import ConfigError

GROUP = "nats_sinks.sinks"


def sink_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


@cache
def sink_class(name: str) -> Any:
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        choices = ", ".join(sink_names())
        raise ConfigError(f"sink.type: no sink is named `{printable(name, 40)}`. Use one of: {choices}.")
    try:
        found = installed[name].load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"sink.type: the `{name}` sink cannot be loaded: {error}. Install it again.") from None
    if not (isinstance(found, type) and hasattr(found, "write_batch")):
        raise ConfigError(f"sink.type: the entry point `{name}` must name a subclass of nats_sinks.Sink.")
    return found
