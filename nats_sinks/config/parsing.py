"""Text to a checked model, for configs and profiles. Each error names the key and the cause, and quotes no value."""

import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from nats_sinks.config.base import Section, UnknownKeys
from nats_sinks.errors import ConfigError

S = TypeVar("S", bound=Section)


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Fix the syntax there.") from None


def parse_toml(text: str, path: Path) -> Any:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. Fix the syntax there.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key `{key}` appears twice in one object")
        found[key] = value
    return found


def validate(model: type[S], data: dict[str, Any], context: dict[str, Any], *at: str) -> S:
    try:
        return model.model_validate(data, context=context)
    except ValidationError as error:
        raise ConfigError("\n".join(_problems(error, at))) from None


def _problems(error: ValidationError, at: tuple[str, ...]) -> Iterator[str]:
    for problem in error.errors(include_input=False):
        path = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in at + problem["loc"] if part != "[key]"
        )
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, UnknownKeys):
            yield from (f"{path}.{key}: unknown key. {advice}"[1:] for key, advice in cause.advice.items())
            continue
        message = {
            "missing": "is required. Add it",
            "model_type": "must be a section of keys: an object in JSON, a table in TOML",
            "path_type": "must be a path, in quotes",
            "string_type": "must be text, in quotes",
        }.get(problem["type"]) or problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        yield f"{path[1:]}: {message}." if path else f"{message}."
