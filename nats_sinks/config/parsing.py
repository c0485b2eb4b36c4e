"""Text to a checked model, for configs and profiles. Each error names the key and the cause, and quotes no value."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nats_sinks.common.strictjson import deeper_than
from nats_sinks.config.base import Section, UnknownKeys
from nats_sinks.config.migration import REPLACED_KEYS, REQUIRED_KEYS
from nats_sinks.errors import ConfigError

_MAX_LEVELS = 128


def _not_too_deep(data: Any) -> Any:
    if deeper_than(data, _MAX_LEVELS):
        raise ValueError(f"it is nested more than {_MAX_LEVELS} levels deep")
    return data


def parse_json(text: str, path: Path) -> Any:
    try:
        return _not_too_deep(json.loads(text, object_pairs_hook=_without_repeats))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Fix the syntax there.") from None


def parse_toml(text: str, path: Path) -> Any:
    try:
        return _not_too_deep(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. Fix the syntax there.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key `{key}` appears twice in one object")
        found[key] = value
    return found


def validate[S: Section](model: type[S], data: dict[str, Any], context: dict[str, Any], *at: str) -> S:
    """An unknown key hides the other faults of its section, so those are looked for again without it."""
    problems: list[str] = []
    while True:
        try:
            checked = model.model_validate(data, context=context)
            break
        except ValidationError as error:
            problems += _problems(error, at)
            if (pruned := _without_unknown_keys(data, error)) == data:
                raise ConfigError("\n".join(dict.fromkeys(problems))) from None
            data = pruned
    if problems:
        raise ConfigError("\n".join(problems))
    return checked


def _without_unknown_keys(data: dict[str, Any], error: ValidationError) -> dict[str, Any]:
    pruned = deepcopy(data)
    for problem in error.errors(include_input=False):
        if isinstance(cause := problem.get("ctx", {}).get("error"), UnknownKeys):
            with suppress(LookupError, TypeError):  # The place may be in what a validator made of the data.
                section: Any = reduce(getitem, problem["loc"], pruned)  # type: ignore[arg-type]
                for key in cause.advice:
                    del section[key]
    return pruned


def _problems(error: ValidationError, at: tuple[str, ...]) -> Iterator[str]:
    for problem in error.errors(include_input=False):
        parts = [part for part in at + problem["loc"] if part != "[key]"]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
        names = [part for part in parts if isinstance(part, str)]
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, UnknownKeys):
            for key, advice in cause.advice.items():
                replaced = REPLACED_KEYS.get(".".join([*names, key]))
                advice = f"It is one of nats-sinks. {replaced}" if replaced else advice
                yield f"{path}.{key}: unknown key. {advice}"[1:]
            continue
        message = {
            "missing": REQUIRED_KEYS.get(".".join(names), "is required. Add it"),
            "model_type": "must be a section of keys: an object in JSON, a table in TOML",
            "path_type": "must be a path, in quotes",
            "string_type": "must be text, in quotes",
        }.get(problem["type"]) or problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        yield f"{path[1:]}: {message}." if path else f"{message}."
