"""Lays out what `trace` found: a row for each event, and an arrow from each cause or input to its effect."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from nats_sinks.audit.trace import Node

MAX_ROWS = 40
ROW, WIDTH = 44, 150
"""In pixels, as in report.css."""
_DOT_X = WIDTH - 14


class Row(NamedTuple):
    node: Node
    links: list[tuple[str, int]]
    """The relation and the row of each of its causes and inputs."""


class Graph(NamedTuple):
    rows: list[Row]
    arrows: list[str]
    """SVG path data."""
    is_cut: bool
    row_height: int = ROW
    width: int = WIDTH
    dot_x: int = _DOT_X


def _name(node: Node) -> str:
    return str(node.get("record") or f"nowhere {node['value']}")


def _edges(node: Node) -> Iterator[tuple[Node, str, Node]]:
    for cause in node.get("causes", ()):
        yield cause, cause["relation"], node
        yield from _edges(cause)
    for effect in node.get("effects", ()):
        yield node, effect["relation"], effect
        yield from _edges(effect)


def lay_out(trace: dict[str, Any]) -> Graph:
    """Events that are linked to no other are left out. The rest are in the order of making."""
    edges = [edge for root in trace["roots"] for edge in _edges(root)]
    linked = {_name(node): node for cause, _, effect in edges for node in (cause, effect)}
    names = sorted(list(linked)[:MAX_ROWS], key=lambda name: linked[name].get("message_created_at_epoch_ns", 0))
    numbers = {name: number for number, name in enumerate(names)}
    graph = Graph([Row(linked[name], []) for name in names], [], trace["truncated"] or len(linked) > MAX_ROWS)
    for cause, relation, effect in dict.fromkeys((_name(a), relation, _name(b)) for a, relation, b in edges):
        if cause in numbers and effect in numbers:
            graph.rows[numbers[effect]].links.append((relation, numbers[cause]))
            graph.arrows.append(_arrow(numbers[cause], numbers[effect]))
    return graph


def _arrow(start: int, end: int) -> str:
    """Draw an arc that bulges more the further it goes, with a head at its end."""
    x, from_y, to_y = _DOT_X - 11, (start + 0.5) * ROW + 3, (end + 0.5) * ROW - 3
    bulge = x - 170 * (1 - 0.8 ** max(1, abs(end - start)))
    return f"M{x} {from_y}C{bulge:.0f} {from_y} {bulge:.0f} {to_y} {x} {to_y}m-6 -4l6 4l-7 3"
