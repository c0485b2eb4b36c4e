"""Publishers that are not written in Python, or were written for nats-sinks."""

import base64
import json
import os
import random
import shutil
import struct
import subprocess
from hashlib import sha256
from pathlib import Path
from typing import get_args

import pytest

from nats_sinks import read_envelope, read_records, sign_message
from nats_sinks.admission.signatures import signed_bytes, statement
from nats_sinks.config.protection import SignedField
from tests.evidence.helpers import invoke, run
from tests.identity.helpers import drain
from tests.support.site import METADATA, message, shared_data

NODE = Path(__file__).parents[2] / "examples/node"
KEY = bytes(range(32))
KEY_B64 = base64.b64encode(KEY).decode()
RULE = {"subject": "mission.>", "algorithm": "hmac-sha256", "key_id": "buoy-1", "key_b64": KEY_B64}


def vector(subject, headers, body):
    fields, envelope = get_args(SignedField), read_envelope(subject, body.encode(), headers)
    data = signed_bytes(statement(envelope, sha256(body.encode()).hexdigest(), "hmac-sha256", "buoy-1", fields))
    signature = sign_message(subject, body.encode(), headers, key=KEY, key_id="buoy-1")
    expected = {"statement": data.decode(), "signature": signature["Nats-Sinks-Authenticity-Signature"]}
    return {"subject": subject, "headers": headers, "body": body} | expected


def node(*arguments, **options):
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs Node.js 26 and npm")
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def require_signatures(site, rule=RULE):
    site.add_stream("MISSION", ["mission.>"])
    rules = [rule | {"signed_fields": list(get_args(SignedField))}]
    site.configure(nats={"stream": "MISSION", "subject": None}, message_authenticity={"rules": rules})


def test_python_and_node_agree_on_the_vectors_and_on_any_number(tmp_path):
    shipped = json.loads((NODE / "vectors.json").read_text())
    assert [vector(each["subject"], each["headers"], each["body"]) for each in shipped["vectors"]] == shipped["vectors"]
    chance = random.Random(1)
    numbers = [struct.unpack("d", chance.randbytes(8))[0] for _ in range(500)]
    numbers += [
        round(chance.uniform(-9, 9), chance.randrange(17)) * 10.0 ** chance.randrange(-8, 22) for _ in range(1500)
    ]
    texts = [chance.choice(["%r", "%.17e", "%.5E"]) % each for each in numbers if abs(each) < 1e308]
    headers = ({METADATA: f'{{"n":[{",".join(texts[at : at + 100])}]}}'} for at in range(0, len(texts), 100))
    shipped["vectors"] += [vector("a", each, "") for each in headers]
    (more := tmp_path / "vectors.json").write_text(json.dumps(shipped))
    assert node("node", NODE / "check-vectors.js", more) == f"{len(shipped['vectors'])} vectors pass.\n"


def test_the_node_example_publishes_a_message_that_verifies(site, tmp_path):
    require_signatures(site)
    example = shutil.copytree(NODE, tmp_path / "node", ignore=shutil.ignore_patterns("node_modules"))
    node("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline", cwd=example)
    node("node", "publish.js", site.server.url, cwd=example, env=os.environ | {"KEY_B64": KEY_B64})
    drain(site, [])
    [record] = read_records(site.config)
    assert (record.status, record.signature.key_id) == ("stored", "buoy-1")


def test_one_validate_names_every_change_that_the_configs_of_nats_sinks_need(site, monkeypatch):
    data = shared_data("nats-sinks-0.4.3")
    invoke("validate", data / "config-minimal-file.json")
    errors = invoke("validate", data / "config-file-full.json", code=2).output.splitlines()
    advice = {line.split(": ")[2]: line for line in errors}
    full = json.loads((data / "config-file-full.json").read_text())
    for path in [path for path, line in advice.items() if "It is one of nats-sinks. Remove it" in line]:
        *parents, key = path.replace("[", ".").replace("]", "").split(".")
        section = full
        for name in parents:
            section = section[int(name) if name.isdigit() else name]
        del section[key], advice[path]
    fields = advice.pop("message_authenticity.rules[0].signed_fields")
    full["message_authenticity"]["rules"][0]["signed_fields"] = json.loads(
        fields[fields.index('["') : fields.index('"]') + 2]
    )
    rule = advice.pop("encryption")
    full["encryption"]["enabled"] = True
    full["encryption"]["rules"].append(json.loads(rule[rule.index("{") : rule.index("}") + 1]))
    assert advice == {}

    monkeypatch.setenv("SAMPLE_PAYLOAD_KEY_B64", KEY_B64)
    monkeypatch.setenv("SAMPLE_HMAC_KEY_B64", base64.b64encode(bytes(range(32, 64))).decode())
    monkeypatch.setenv("NATS_SINKS_NATS_URL", site.server.url)
    inputs = json.loads((data / "published-inputs.json").read_text())
    site.add_stream("REJECTS", ["rejects.>"])
    minimal = json.loads((data / "config-minimal-file.json").read_text())
    for root, config in ("buoy", minimal), ("harbor", full):
        site.add_stream(config["nats"]["stream"], [f"{root}.>"])
        site.path.write_text(json.dumps(config))
        subjects = (each["subject"].replace("harbor", root) for each in inputs)
        bodies = (base64.b64decode(each["payload_base64"]) for each in inputs)
        drain(site, list(map(message, bodies, [each["headers"] for each in inputs], subjects, strict=True)))
        records = list(read_records(site.config))
        assert [each.reason for each in records] == [None] * 7 + ["signature_invalid" if root == "harbor" else None]
    assert records[6].signature.key_id == "sample-hmac-1"
    assert [each.stream_sequence for each in records if each.payload_format == "encrypted"] == [5, 6, 8]


@pytest.mark.parametrize("algorithm", ["hmac-sha256", "ed25519"])
def test_synth_signs_and_check_event_shows_what_it_expected(site, algorithm):
    options = []
    if algorithm == "ed25519":
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        public = Ed25519PrivateKey.from_private_bytes(KEY).public_key().public_bytes_raw()
        require_signatures(site, RULE | {"algorithm": algorithm, "key_b64": base64.b64encode(public).decode()})
        assert "--key-file" in run(site, "synth", "--sign", code=2).output
        (private := site.directory / "private.key").write_text(KEY_B64 + "\n")
        options = ["--key-file", private]
    else:
        require_signatures(site)
    run(site, "synth", "--count", "5", "--sign", *options)
    drain(site, [])
    assert [each.signature.algorithm for each in read_records(site.config)] == [algorithm] * 5

    parts = {"Algorithm": algorithm, "Key-Id": "buoy-1", "Signature": "AAAA"}
    wrong = [word for name, value in parts.items() for word in ("-H", f"Nats-Sinks-Authenticity-{name}: {value}")]
    output = run(site, "check-event", "--subject", "mission.a", "--metadata", '{"n":1.50}', *wrong, code=1).output
    assert vector("mission.a", {METADATA: '{"n":1.5}'}, "")["statement"].replace("hmac-sha256", algorithm) in output
