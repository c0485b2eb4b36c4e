"""Turns the facts into HTML."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

import jinja2
from markupsafe import Markup

from nats_sinks import __version__
from nats_sinks.audit.report import charts, wording
from nats_sinks.audit.report.facts import Facts
from nats_sinks.audit.report.verdicts import verdicts
from nats_sinks.common import ranges
from nats_sinks.common.text import printable

MAX_ROWS = 50
_MAX_TEXT = 500


def _harmless(value: object) -> object:
    """Runs on all that the template prints, before escaping: that alone lets direction marks through."""
    if isinstance(value, Markup):
        return value
    if isinstance(value, float):
        return f"{value:.1f}"
    return printable(str(value), _MAX_TEXT)


def _file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def page(template: str, **values: object) -> str:
    """Fill a template of this folder. It gets the style sheet, and the hash that allows that."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_file),
        autoescape=True,
        finalize=_harmless,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=wording.counted,
        moment=wording.moment,
        length_of_time=wording.length,
        number="{:,}".format,
        ranges=ranges.describe,
    )
    environment.globals.update(MAX_ROWS=MAX_ROWS, charts=charts)
    style = _file("report.css")
    return environment.get_template(template).render(
        **values,
        version=__version__,
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
    )


def render(facts: Facts) -> str:
    return page("report.html", facts=facts, verdicts=verdicts(facts))
