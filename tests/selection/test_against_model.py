"""Random histories of records, profiles, keys, holds and rules, compared with a plain model.

SELECTION_HISTORIES=500 runs more of them. A failure prints the steps that led to it.
"""

import json
import os
from random import Random

import pytest

from tests.admission.helpers import add_profile, key
from tests.audit.offline import OfflineSite
from tests.evidence.helpers import run
from tests.retention.helpers import apply, hold, release, surviving
from tests.selection.helpers import store
from tests.selection.model import FIELD, PROFILE, Model, Scope, Sent
from tests.support.site import message

HISTORIES = int(os.environ.get("SELECTION_HISTORIES", "6"))
STEPS = 30
SUBJECTS = ["events.a", "events.b"]
IDS = ["Kx-71", "9001", "Zoë/5"]
SPELLINGS = [*IDS, *IDS, "kx-71", " Kx-71 ", "ZOË/5"]
PROFILE_PATHS = ["metadata.parcel", "body.parcel", "body.other"]
PATHS = [FIELD, FIELD, FIELD, "tenant", "metadata.parcel", "body.parcel"]


class History:
    def __init__(self, site, seed):
        self.site, self.random, self.model = site, Random(seed), Model()
        self.sent, self.key = 0, None
        # It keeps the field's name known while the other profile is absent.
        add_profile(site, "anchor", lineage={FIELD: "metadata.anchor"})

    def play(self):
        steps = [self.store] * 4 + [self.query] * 4 + [self.change_profile, self.change_keys, self.place_hold] * 2
        steps += [self.release_hold, self.change_rules, self.recover, self.apply]
        opening = [self.change_profile, self.change_keys, self.store]
        for step in [*opening, *self.random.choices(steps, k=STEPS), self.expire_all, self.apply]:
            print(step.__name__)
            step()
        run(self.site, "verify")

    # What is drawn

    def _value(self):
        one = self.random.choice([*SPELLINGS, 9001])
        return [one, self.random.choice(SPELLINGS)] if self.random.random() < 0.2 else one

    def _fields(self, *names):
        return {name: self._value() for name in names if self.random.random() < 0.6}

    def _record(self):
        choose = self.random.choice
        named = choose([{"profile": PROFILE}] * 4 + [{"profile": PROFILE, "profile_version": 7}, {"profile": "x"}, {}])
        metadata = named | choose([{"ok": 1}, {"ok": 1}, {}]) | self._fields("tenant", "parcel")
        metadata = choose([metadata] * 8 + [None, json.dumps(metadata, ensure_ascii=False)[:-1]])
        body = self._fields("parcel", "other")
        body = choose([body] * 6 + [b"\xff" + json.dumps(body, ensure_ascii=False).encode(), b"plain text"])
        self.sent += 1
        return Sent(self.sent, choose(SUBJECTS), metadata, body, self.key)

    def _message(self, record):
        style = {"ensure_ascii": self.random.random() < 0.3}
        body, metadata = record.body, record.metadata
        if isinstance(body, dict):
            body = json.dumps(body, indent=self.random.choice([None, 1]), **style).encode()
        if isinstance(metadata, dict):
            metadata = json.dumps(metadata, **style)
        return message(body, subject=record.subject, metadata=metadata)

    def _scope(self):
        paths = self.random.sample(PATHS, self.random.choice([1, 1, 1, 2]))
        where = {path: self.random.sample(SPELLINGS, self.random.choice([1, 1, 2])) for path in paths}
        scope = Scope(where, self.random.choice([None, None, None, *SUBJECTS]))
        flags = [f"--where={path}={value}" for path, values in where.items() for value in values]
        print(" ", scope)
        return scope, flags + (["--subject", scope.subject] if scope.subject else [])

    # The steps

    def store(self):
        records = [self._record() for _ in range(self.random.randint(3, 10))]
        store(self.site, list(map(self._message, records)), records[0].sequence)
        for record in records:
            self.model.store(record)
            print(" ", record)

    def change_profile(self):
        path = self.model.profile_path = self.random.choice([*PROFILE_PATHS, None])
        print(" ", path)
        if path:
            add_profile(self.site, PROFILE, {"required": ["ok"]}, lineage={FIELD: path})
        else:
            (self.site.directory / f"profiles/{PROFILE}.json").unlink(missing_ok=True)

    def change_keys(self):
        present = self.random.choice([None, 1, 2])
        old = [key(number) for number in (1, 2) if number != present and self.random.random() < 0.7]
        self.site.configure(encryption=None)
        self.site.configure(encryption=(key(present) if present else {"enabled": False}) | {"old_keys": old})
        self.key = key(present)["key_id"] if present else None
        self.model.keys_at_hand = {self.key, *(each["key_id"] for each in old)}
        print(" ", self.key, self.model.keys_at_hand)

    def change_rules(self):
        choose = self.random.choice
        self._set_rules([(choose([">", *SUBJECTS]), choose(["0s", "0s", "0s", "1y", "forever"])) for _ in range(2)])

    def expire_all(self):
        self._set_rules([(">", "0s")])

    def _set_rules(self, rules):
        print(" ", rules)
        self.model.rules = rules
        self.site.configure(retention={"rules": [{"subject": subject, "keep": keep} for subject, keep in rules]})

    def place_hold(self):
        scope, flags = self._scope()
        self.model.holds[hold(self.site, *flags)] = scope

    def release_hold(self):
        if self.model.holds:
            hold_id = self.random.choice(list(self.model.holds))
            release(self.site, hold_id)
            print(" ", self.model.holds.pop(hold_id))

    def recover(self):
        run(self.site, "recover")

    def apply(self):
        apply(self.site)
        model, left = self.model, set(surviving(self.site))
        assert left <= set(model.records)
        for sequence, record in list(model.records.items()):
            scopes = model.holds.values()
            if not model.has_expired(record) or any(model.must_hold(record, scope) for scope in scopes):
                assert sequence in left, f"erased: {record}"
            elif not any(model.could_hold(record, scope) for scope in scopes):
                assert sequence not in left, f"kept: {record}"
            if sequence not in left:
                del model.records[sequence]

    def query(self):
        scope, flags = self._scope()
        code, found = self._answer(*flags)
        assert (code, found) == self._answer(*flags, "--scan")
        model, records = self.model, self.model.records.values()
        exact = {each.sequence for each in records if model.matches(each, scope)}
        locked = {each.sequence for each in records if model.is_locked(each)}
        assert found == sorted(set(found))
        assert set(found) - exact <= {each.sequence for each in records if model.may_match_unread(each, scope)}
        if code == 0:
            assert exact <= set(found)
        else:  # It may be partial only for want of a key.
            assert code == 1 and locked and exact - locked <= set(found)

    def _answer(self, *flags):
        result = run(self.site, "query-lineage", *flags, "--limit", 1000, "--format", "json", code=None)
        return result.exit_code, [each["stream_sequence"] for each in json.loads(result.stdout)["records"]]


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_a_file_store_agrees_with_the_model(tmp_path, seed):
    with OfflineSite(tmp_path) as site:
        History(site, seed).play()


@pytest.mark.parametrize("seed", range(HISTORIES // 6))
def test_a_database_agrees_with_the_model(postgres_site, seed):
    History(postgres_site, f"database {seed}").play()
