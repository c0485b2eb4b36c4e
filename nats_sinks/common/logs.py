"""Log lines on stderr: one for each event, whatever its text holds."""

import logging

import orjson

from nats_sinks.common.text import printable
from nats_sinks.common.times import format_time


class _Formatter(logging.Formatter):
    """Leaves tracebacks out: an exception's text can quote a message."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        at, message = format_time(int(record.created * 1e9)), printable(record.getMessage())
        if self._as_json:
            line = {"time": at, "level": record.levelname, "logger": record.name, "message": message}
            return orjson.dumps(line).decode()
        return f"{at} {record.levelname:<7} {message}"


def configure_logging(level: str, style: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style == "json"))
    # Libraries stay at WARNING, since their debug lines can hold bodies and secrets.
    logging.basicConfig(
        handlers=[handler], level=max(logging.WARNING, logging.getLevelNamesMapping()[level]), force=True
    )
    for package in "nats_sinks", "nats_sinks_file", "nats_sinks_sql":
        logging.getLogger(package).setLevel(level)
