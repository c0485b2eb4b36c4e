"""Fuzz with atheris, one target at a time: `python -m tests.fuzz [--seconds N] [TARGET ...]`.

Needs `pip install atheris`. An input that fails is saved in found/, where the tests run it from then on.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

FOUND = Path(__file__).with_name("found")


def fuzz(target, seeds, seconds, corpus):
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={FOUND}/{target.__name__}-", "-timeout=20"]
    atheris.Setup([sys.argv[0], *options, "-print_final_stats=1", "-verbosity=0", str(corpus)], target)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=int, default=25)
    parser.add_argument("--corpus", type=Path, help="fuzz one target in this process, keeping its corpus here")
    arguments = parser.parse_args()
    with atheris.instrument_imports(include=["nats_sinks", "nats_sinks_file"] if arguments.corpus else ["-"]):
        from tests.fuzz.targets import TARGETS, seeds_of
    if arguments.corpus:
        target = TARGETS[arguments.targets[0]]
        return fuzz(target, seeds_of(target), arguments.seconds, arguments.corpus)
    FOUND.mkdir(exist_ok=True)
    failed = []
    for name in arguments.targets or TARGETS:
        print(f"Fuzzing {name}", flush=True)
        with tempfile.TemporaryDirectory() as corpus:  # libFuzzer ends the process that it runs in.
            command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={arguments.seconds}", "--corpus", corpus]
            if subprocess.run(command, check=False).returncode:
                failed.append(name)
    return f"Failed: {', '.join(failed)}" if failed else None


sys.exit(main())
