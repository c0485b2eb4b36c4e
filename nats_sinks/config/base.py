"""What every section of the config shares: strict keys, paths and secrets."""

import codecs
import os
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import quote, unquote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    SecretStr,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from nats_sinks.common import subjects
from nats_sinks.errors import ConfigError
from nats_sinks.records.fieldpath import checked_path

REDACTED = "**********"
MAX_FILE_BYTES = 4 * 2**20

# People paste a secret where its variable or its file belongs, so only these forms are taken for names.
_VARIABLE_NAME = re.compile(r"[A-Z]+[0-9]*(_[A-Z]+[0-9]*)+")
_FILE_NAME = re.compile(r"(~|\.\.?)?/[\w./ -]+|[\w./ -]+\.[a-z]{2,5}")


def _from_config_directory(path: Path, info: ValidationInfo) -> Path:
    """Relative to the config file, so that the service and an auditor's shell mean the same place."""
    base: Path = (info.context or {}).get("directory", Path.cwd())
    return Path(os.path.normpath(base / os.path.expanduser(path)))  # noqa: PTH111


def _not_blank(value: Any) -> Any:
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError("must be a path")
    return value


def checked_pattern(text: str) -> str:
    if not subjects.is_pattern(text):
        raise ValueError("must be a NATS subject such as `mission.*.track` or `mission.>`, with no spaces")
    return text


def _literal(text: str) -> str:
    if not subjects.is_literal(text):
        raise ValueError("must be one NATS subject such as `rejects.mission`, with no wildcards or spaces")
    return text


ConfigPath = Annotated[Path, BeforeValidator(_not_blank), AfterValidator(_from_config_directory)]
SubjectPattern = Annotated[str, AfterValidator(checked_pattern)]
Subject = Annotated[str, AfterValidator(_literal)]
PathToField = Annotated[str, AfterValidator(checked_path)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def redact_url(url: str) -> str:
    """Hide a URL's login and its query, whatever characters they hold."""
    scheme, rest = split_scheme(url)
    login, at, address = rest.rpartition("@")
    if "?" in login:  # What follows the `@` is the host, or the end of a secret in the query.
        return scheme + REDACTED
    address, question_mark, _ = address.partition("?")
    shown = f"{scheme}{REDACTED}@{address}" if at else scheme + address
    return f"{shown}?{REDACTED}" if question_mark else shown


def is_host(name: str | None) -> bool:
    """Say whether a name can be looked up. One with an empty or overlong label makes `socket` raise no OSError."""
    try:
        return bool(name and name.isprintable() and name.encode("idna"))
    except UnicodeError:
        return False


def split_scheme(url: str) -> tuple[str, str]:
    """Split a URL after its `scheme://`, which may be absent."""
    scheme = re.match(r"[A-Za-z][A-Za-z0-9+]*://", url)
    return (scheme[0], url[scheme.end() :]) if scheme else ("", url)


def encode_login(url: str) -> str:
    """Percent-encode what stands before a URL's last `@`, leaving alone what is encoded already.

    Parsers end a login at a `/`, `?`, `#` or `@`, and then take the rest of the password for a host or a path.
    """
    scheme, rest = split_scheme(url)
    login, at, address = rest.rpartition("@")
    try:
        unquote(login, errors="strict")
        login = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", login)
    except UnicodeDecodeError:  # As in `100%bad`: these are no escapes.
        login = login.replace("%", "%25")
    return scheme + quote(login, safe="%:,") + at + address


def _is_variable_name(text: str) -> bool:
    return text in os.environ or bool(_VARIABLE_NAME.fullmatch(text))


def _is_no_path(value: Any, info: ValidationInfo) -> bool:
    """Whether this is text that neither looks like a path nor names a file."""
    if not isinstance(value, str) or not value.strip() or "\0" in value or _FILE_NAME.fullmatch(value):
        return False
    return not os.path.lexists(_from_config_directory(Path(value), info))


def refuse_utf16(data: bytes, what: str) -> None:
    """Windows PowerShell saves all that is redirected in that encoding."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or (0 in data[:2] and any(data[:4])):
        raise ConfigError(f"Cannot read {what}: it is UTF-16, not UTF-8. Save it as UTF-8.")


def read_text(path: Path, what: str, max_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)  # A pipe has no size to ask for.
        if len(data) > max_bytes:
            raise ConfigError(f"Cannot read {what} {path}: it is larger than {max_bytes} bytes. Is it the right file?")
        refuse_utf16(data, f"{what} {path}")
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ConfigError(f"Cannot read {what} {path}: {error.strerror}. Check the path and its mode.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"Cannot read {what} {path}: it is not UTF-8. Save it as UTF-8.") from None


def check_all(*checks: Callable[[], object]) -> None:
    """Run every check, and raise one ConfigError with all that they found."""
    problems: list[str] = []
    for check in checks:
        try:
            check()
        except ConfigError as error:
            problems += str(error).split("\n")
    if problems:
        raise ConfigError("\n".join(dict.fromkeys(problems)))


class UnknownKeys(ValueError):
    def __init__(self, advice: dict[str, str]) -> None:
        super().__init__("unknown keys")
        self.advice = advice


class Section(BaseModel):
    """A secret `x` is three fields: `x: SecretStr`, `x_env` and `x_file`. It is read only when needed."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    secret_files: ClassVar[tuple[str, ...]] = ()
    """Keys that name a file with a secret in it, besides each `x_file`."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        advice = {}
        for key in data:
            if key not in cls.model_fields:
                close = get_close_matches(key.lower(), cls.model_fields, 1, 0.75)
                known = ", ".join(cls.model_fields)
                advice[key] = f"Did you mean `{close[0]}`?" if close else f"Remove it; the keys here are {known}."
        if advice:
            raise UnknownKeys(advice)
        return data

    @model_validator(mode="before")
    @classmethod
    def _forget_pasted_secrets(cls, data: Any, info: ValidationInfo) -> Any:
        """Replace a secret's path that is probably the secret itself, so that nothing can print it."""
        if not isinstance(data, dict):
            return data
        keys = [*cls.secret_files, *(f"{name}_file" for name in cls._secret_names())]
        return data | {key: REDACTED for key in keys if _is_no_path(data.get(key), info)}

    @model_serializer(mode="wrap")
    def _hide_pasted_secrets(self, serialize: SerializerFunctionWrapHandler) -> Any:
        shown = serialize(self)
        for key in (f"{name}_env" for name in self._secret_names()):
            if isinstance(shown.get(key), str) and not _is_variable_name(shown[key]):
                shown[key] = REDACTED
        return shown

    @model_validator(mode="after")
    def _one_source_per_secret(self) -> Self:
        for name in self._secret_names():
            if len(self._sources(name)) > 1:
                raise ValueError(f"set only one of {name}, {name}_env and {name}_file")
        return self

    @classmethod
    def _secret_names(cls) -> list[str]:
        return [name.removesuffix("_env") for name in cls.model_fields if name.endswith("_env")]

    def _sources(self, name: str) -> list[Any]:
        values = (getattr(self, name + suffix) for suffix in ("", "_env", "_file"))
        return [value for value in values if value is not None]

    def has_secret(self, name: str) -> bool:
        return bool(self._sources(name))

    def secret(self, name: str) -> str | None:
        match self._sources(name):
            case [SecretStr() as value]:
                return value.get_secret_value()
            case [Path() as path]:
                return read_text(path, f"{name}_file").rstrip("\r\n")
            case [str() as variable] if os.environ.get(variable):
                return os.environ[variable].rstrip("\r\n")
            case [str() as variable] if _is_variable_name(variable):
                raise ConfigError(f"{name}_env: the environment variable {variable} is not set. Set it.")
            case [str()]:
                advice = "Set it, and give its name here, not the secret"
                raise ConfigError(f"{name}_env: the environment variable that it names is not set. {advice}.")
        return None

    def check_secrets(self) -> None:
        """Read every secret here and below, so that a missing one is found now."""
        own = (partial(self.secret, name) for name in self._secret_names())
        check_all(*own, *(partial(section._check_secrets_under, key) for key, section in self._keyed_sections()))

    def _check_secrets_under(self, key: str) -> None:
        try:
            self.check_secrets()
        except ConfigError as error:
            raise ConfigError("\n".join(key + line for line in str(error).splitlines())) from None

    def _keyed_sections(self) -> Iterator[tuple[str, Section]]:
        """Each has its key and a dot if the user named it, since several of those may take the same secret."""
        for key, value in self:
            if isinstance(value, dict):
                items = [(f"{key}.{name}.", item) for name, item in value.items()]
            else:
                items = [("", item) for item in (value if isinstance(value, list) else [value])]
            yield from (each for each in items if isinstance(each[1], Section))


class Switchable(Section):
    """A section that is on when it sets anything: a forgotten flag must not turn a safeguard off."""

    enabled: bool = False
    """On by default once any other key of the section is set."""

    @model_validator(mode="before")
    @classmethod
    def _on_when_used(cls, data: Any) -> Any:
        return {"enabled": True, **data} if isinstance(data, dict) and data else data
