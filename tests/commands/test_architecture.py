"""The import directions of docs/architecture.md, read from that page."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TABLE = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("\n## ")[0]
LAYERS = re.findall(r"^\| `(\w+)(?:\.py)?` \|", TABLE, re.MULTILINE)
SOURCES = sorted(path for folder in ("nats_sinks", "sinks") for path in (ROOT / folder).rglob("*.py"))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def rank(module):
    """The modules directly in nats_sinks that the table does not name come first."""
    name = [*module.split("."), ""][1]
    return LAYERS.index(name) if name in LAYERS else -1


def core_imports():
    for path in SOURCES:
        if path.is_relative_to(ROOT / "nats_sinks") and not re.fullmatch(
            r"nats_sinks/__\w+", module := str(path.relative_to(ROOT))[:-3]
        ):
            yield from ((module.replace("/", "."), name) for name in imports_of(path))


def test_the_page_names_every_package():
    assert {path.parent.name for path in (ROOT / "nats_sinks").glob("*/__init__.py")} <= set(LAYERS)


def test_a_package_imports_only_those_above_it():
    ours = [(module, name) for module, name in core_imports() if name.startswith("nats_sinks.")]
    assert ours
    assert [(module, name) for module, name in ours if rank(name) > rank(module)] == []


def test_the_core_imports_no_sink():
    assert [pair for pair in core_imports() if pair[1].startswith("nats_sinks_")] == []


@pytest.mark.parametrize(
    ("library", "home"),
    [
        ("nats", "jetstream/"),
        ("oracledb", "nats_sinks_sql/oracle"),
        ("psycopg", "postgres.py"),
        ("click", "cli/"),
        ("boto3", "bucket.py"),
    ],
)
def test_a_library_is_known_in_one_place_only(library, home):
    users = [
        str(path.relative_to(ROOT)) for path in SOURCES if library in {name.split(".")[0] for name in imports_of(path)}
    ]
    assert users
    assert [path for path in users if home not in path] == []
