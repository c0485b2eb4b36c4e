from contextlib import suppress
from functools import reduce
from operator import or_
from types import GenericAlias
from typing import Any, Literal

import click
from pydantic import Field, create_model

from nats_sinks.cli.output import print_json
from nats_sinks.config.followers import OWN_TYPES, follower_model
from nats_sinks.config.model import Config
from nats_sinks.config.sinks import sink_class, sink_names
from nats_sinks.errors import ConfigError


@click.command()
def command() -> None:
    """Print a JSON Schema of the config, for editors.

    It covers the sinks that are installed. Name the file in a JSON config's "$schema" key, or in a TOML
    config's first line, as #:schema ./nats-sink.schema.json.

    \b
    Example:
      nats-sink config-schema > nats-sink.schema.json
    """
    sinks: list[Any] = []
    for name in sink_names():
        with suppress(ConfigError):
            options = sink_class(name).Options
            only: Any = Literal[name]
            sinks.append(create_model(f"{name.title()}Sink", __base__=options, type=(only, ...)))
    fields: dict[str, Any] = {"sink": (reduce(or_, sinks), ...), "link": (str, Field(default="", alias="$schema"))}
    fields["stores"] = GenericAlias(dict, (str, reduce(or_, sinks))), {}
    followers: list[Any] = []
    for name in (*OWN_TYPES, *sink_names()):
        with suppress(ConfigError):
            only = Literal[name]
            followers.append(create_model(f"{name.title()}Follower", __base__=follower_model(name), type=(only, ...)))
    fields["followers"] = GenericAlias(dict, (str, reduce(or_, followers))), {}
    schema = create_model("NatsCustodyConfig", __base__=Config, **fields).model_json_schema()
    print_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema})
