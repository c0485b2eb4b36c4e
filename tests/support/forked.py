"""Runs a command in a process of its own, forked from one that has imported the product already.

Importing is most of a short command's time, and the tests run thousands.
"""

import multiprocessing
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from nats_sinks import cli
from nats_sinks.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_COMMANDS = [f"{cli.__name__}.{module.name}" for module in pkgutil.iter_modules(cli.__path__)]
_STORES = ["nats_sinks_file.store", "nats_sinks_sql.store", "nats_sinks_sql.postgres", "nats_sinks_sql.oracle"]
_CONTEXT.set_forkserver_preload([__name__, *_COMMANDS, *_STORES])


def _be_the_command(arguments, environment, outputs):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["nats-sink", *arguments]
    main(prog_name="nats-sink")


def run(arguments, timeout):
    with TemporaryDirectory() as directory:
        outputs = Path(directory, "stdout"), Path(directory, "stderr")
        process = _CONTEXT.Process(target=_be_the_command, args=(arguments, dict(os.environ), outputs))
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout, stderr=outputs[1].read_text())
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in outputs))
