"""Walks from one event to its causes and inputs, and to its effects."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal

from nats_sinks.admission.declaration import TraceEdge
from nats_sinks.admission.profile import Profile
from nats_sinks.audit.lineage import redacted
from nats_sinks.audit.reread import Rereader
from nats_sinks.audit.search import Search
from nats_sinks.common.strictjson import decode
from nats_sinks.config.model import Config
from nats_sinks.records.fieldpath import FieldPath
from nats_sinks.records.record import Record, Ref

Direction = Literal["causes", "effects"]
Found = tuple[Ref, Record]
Node = dict[str, Any]

_CAUSATION = [TraceEdge(field="causation_id", to=to, relation="cause") for to in ("message_id", "event_id")]


class Tracer:
    def __init__(self, config: Config, search: Search) -> None:
        self._search, self._keys, self._rereader = search, search.keys, Rereader(config, search.keys)
        self._profiles = self._rereader.profiles
        declared = (link for profile in self._profiles.all for link in profile.declared.links)
        self._all_links = list(dict.fromkeys([*_CAUSATION, *declared]))

    def find(self, field: str, value: str) -> Iterator[Found]:
        """Yield the events that were linked to this value when they were stored."""
        for ref, record in self._search.reader.find(field, *self._keys.spellings(value)):
            if record.status == "stored" or (record.status == "quarantined" and ref not in self._search.superseded):
                yield ref, record

    def trace(self, starts: Iterator[Found], *, depth: int, limit: int) -> dict[str, Any]:
        """Breadth first, so that a limit cuts off the far end. Each record is expanded once in each direction."""
        found = list(islice(starts, limit + 1))
        roots = [self._node(*each) for each in found[:limit]]
        queue: deque[tuple[Node, Record, Direction, int]] = deque()
        seen: set[tuple[Ref, Direction]] = set()
        for node, (ref, record) in zip(roots, found, strict=False):
            queue += [(node, record, "causes", 1), (node, record, "effects", 1)]
            seen |= {(ref, "causes"), (ref, "effects")}
        count, dangling, truncated = len(roots), 0, len(found) > limit
        while queue:
            node, record, direction, level = queue.popleft()
            node[direction] = []
            for link, value, target in self._causes(record) if direction == "causes" else self._effects(record):
                if level > depth or count >= limit:
                    node["truncated"] = truncated = True
                    break
                count += 1
                child: Node = {"relation": link.relation, "via": link.field}
                node[direction].append(child)
                if target is None:
                    dangling += 1
                    child |= {"dangling": True, "value": value}
                elif (target[0], direction) in seen:
                    child |= redacted(self._search.reader, *target) | {"repeated": True}
                else:
                    seen.add((target[0], direction))
                    child |= self._node(*target)
                    queue.append((child, target[1], direction, level + 1))
        return {"node_count": count, "dangling": dangling, "truncated": truncated, "roots": roots}

    def _applied(self, record: Record) -> list[tuple[Profile, Any]]:
        return [each[:2] for each in self._profiles.applying_to(decode(record.mission_metadata) or {})]

    def _node(self, ref: Ref, record: Record) -> Node:
        shown = {
            label: FieldPath(path).first({"metadata": metadata})
            for profile, metadata in self._applied(record)
            for label, path in profile.declared.shown.items()
        }
        provenance = {label: value for label, value in shown.items() if value}
        return redacted(self._search.reader, ref, record) | {"provenance": provenance}

    def _links_of(self, record: Record) -> list[TraceEdge]:
        declared = (link for profile, _ in self._applied(record) for link in profile.declared.links)
        return list(dict.fromkeys([*_CAUSATION, *declared]))

    def _values(self, record: Record, field: str) -> list[str]:
        """With --decrypt, a value from an encrypted body is read again, so that it can name a plain header."""
        values = record.values(field)
        if any(value.startswith("hmac:") for value in values) and (findings := self._rereader.findings(record)):
            plain = {self._keys.spellings(value)[-1]: value for name, value, _ in findings.lineage if name == field}
            return [plain.get(value, value) for value in values]
        return values

    def _is_meant(self, link: TraceEdge, record: Record) -> bool:
        return link.profile is None or any(link.profile == each.declared.name for each, _ in self._applied(record))

    def _causes(self, record: Record) -> Iterator[tuple[TraceEdge, str, Found | None]]:
        links = self._links_of(record)
        for field in dict.fromkeys(link.field for link in links):
            ways = [link for link in links if link.field == field]
            for value in dict.fromkeys(self._values(record, field)):
                reached = set()
                for link in ways:
                    for target in self.find(link.to, value):
                        if target[0] not in reached and self._is_meant(link, target[1]):
                            reached.add(target[0])
                            yield link, value, target
                            if link.field == link.to:  # Its many siblings have this value too.
                                break
                if not reached:
                    yield ways[0], value, None

    def _effects(self, record: Record) -> Iterator[tuple[TraceEdge, str, Found | None]]:
        reached = set()
        for link in self._all_links:
            for value in self._values(record, link.to) if self._is_meant(link, record) else ():
                for target in self.find(link.field, value):
                    if target[0] not in reached and link in self._links_of(target[1]):
                        reached.add(target[0])
                        yield link, value, target
