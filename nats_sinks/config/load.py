"""Reads a config file. Every error names the key, the cause and the likely fix, and quotes no value."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nats_sinks.config.base import read_text
from nats_sinks.config.followers import OWN_TYPES, FollowerConfig, follower_model
from nats_sinks.config.model import Config, SinkOptions
from nats_sinks.config.parsing import parse_json, parse_toml, validate
from nats_sinks.config.sinks import sink_class
from nats_sinks.errors import ConfigError

_OVERRIDES = {
    "NATS_SINKS_NATS_URL": ("nats", "url"),
    "NATS_SINKS_NATS_STREAM": ("nats", "stream"),
    "NATS_SINKS_NATS_CONSUMER": ("nats", "consumer"),
    "NATS_SINKS_NATS_SUBJECT": ("nats", "subject"),
    "NATS_SINKS_METRICS_LISTEN": ("metrics", "listen"),
    "NATS_SINKS_LOG_LEVEL": ("logging", "level"),
}


def load_config(path: str | Path) -> Config:
    """Read JSON or TOML, then apply the NATS_SINKS_* environment variables."""
    path = Path(path)
    if path.is_dir():
        raise ConfigError(f"{path} is a directory, and this needs a config file. `nats-sink init` writes one.")
    data = _parse(path)
    for variable, (name, key) in _OVERRIDES.items():
        if (value := os.environ.get(variable)) and isinstance(section := data.setdefault(name, {}), dict):
            section[key] = value
            if key == "url":
                section.pop("urls", None)
    try:
        return config_from(data, path.absolute().parent)
    except ConfigError as error:
        raise ConfigError("\n".join(f"{path}: {line}" for line in str(error).split("\n"))) from None


def config_of_directory(directory: Path) -> Config:
    """Stand in for the config of a file store, for reading it."""
    return Config.around(sink_options({"type": "file", "directory": str(directory.absolute())}, {}, "sink"))


def config_from(data: dict[str, Any], directory: Path | None = None) -> Config:
    """Check a config given as a dict. Relative paths start at `directory`."""
    context = {"directory": directory or Path.cwd()}
    data = {key: value for key, value in data.items() if key != "$schema"}
    problems: list[str] = []

    def checked[T](check: Callable[..., T], section: Any, *at: str, otherwise: T) -> Any:
        """Check a section whose model its `type` decides. A fault there must not hide those of the rest."""
        try:
            return check(section, context, *at) if isinstance(section, dict) else section
        except ConfigError as error:
            problems.append(str(error))
            return otherwise

    unknown = SinkOptions(type="unknown")
    if isinstance(stores := data.get("stores"), dict):
        data["stores"] = {
            name: checked(sink_options, each, "stores", name, otherwise=unknown) for name, each in stores.items()
        }
    if isinstance(followers := data.get("followers"), dict):
        found = {name: checked(_follower, each, name, otherwise=None) for name, each in followers.items()}
        data["followers"] = {name: each for name, each in found.items() if each is not None}
    if isinstance(sink := data.get("sink"), dict):
        data["sink"] = checked(sink_options, sink, "sink", otherwise=unknown)
        if isinstance(delivery := data.get("delivery", {}), dict):
            data["delivery"] = data["sink"].delivery_defaults | delivery
    try:
        config = validate(Config, data, context)
    except ConfigError as error:
        problems.append(str(error))
    if problems:
        raise ConfigError("\n".join(problems))
    return config


def sink_options(section: dict[str, Any], context: dict[str, Any], *at: str) -> SinkOptions:
    """Check a section against the model of the sink that its `type` names."""
    if not isinstance(section.get("type"), str):
        raise ConfigError(f'{".".join(at)}.type: is required. Add it, for example "type": "file".')
    section = {**section, "type": section["type"].strip().lower()}
    try:
        model = sink_class(section["type"]).Options
    except ConfigError as error:
        raise ConfigError(str(error).replace("sink.type", f"{'.'.join(at)}.type", 1)) from None
    options: SinkOptions = validate(model, section, context, *at)
    return options


def _follower(section: dict[str, Any], context: dict[str, Any], name: str) -> FollowerConfig:
    if not isinstance(section.get("type"), str):
        raise ConfigError(f'followers.{name}.type: is required. Add it, for example "type": "http".')
    section = {**section, "type": section["type"].strip().lower()}
    try:
        model = follower_model(section["type"])
    except ConfigError as error:
        problem = str(error).replace("Use one of: ", f"Use one of: {', '.join(OWN_TYPES)}, ", 1)
        raise ConfigError(problem.replace("sink.type", f"followers.{name}.type", 1)) from None
    return validate(model, section, context, "followers", name)


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path, "the config")
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    data = parse_json(text, path) if is_json else parse_toml(text, path)
    if not isinstance(data, dict):
        raise ConfigError(f"{path} must hold one object with `nats` and `sink`. `nats-sink init` writes one.")
    return data
