"""The entry point. A command's module is imported only when it runs, so that queries start fast."""

import atexit
import errno
import gc
import logging
from collections import Counter
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import click

from nats_sinks import __version__
from nats_sinks.common.text import printable
from nats_sinks.errors import CustodyError

_SECTIONS = {
    "Get started": ["demo", "init", "validate", "show-effective-config", "test-sink", "ddl", "test-database", "keys"],
    "Operate": [
        "run",
        "status",
        "followers",
        "witnesses",
        "quarantine",
        "republish",
        "retention",
        "hold",
        "erase",
        "archive",
        "copy",
        "recover",
        "accept-loss",
    ],
    "Audit": [
        "query-lineage",
        "trace",
        "coverage",
        "export",
        "verify",
        "checkpoint",
        "prove",
        "package",
        "verify-proof",
        "report",
    ],
    "Develop": ["synth", "check-event", "config-schema", "completion"],
}


def _share_examples(group: click.Group) -> None:
    """A group's help lists the examples once. Each of its commands shows its own of them."""
    lines = [line.strip() for line in (group.help or "").splitlines()]
    for name, command in group.commands.items():
        own = [line for line in lines if line.startswith(f"nats-sink {group.name} {name} ")]
        if own and "Example" not in (command.help or ""):
            command.epilog = "\n  ".join(["\b\nExamples:", *own])


def _refuse_repeats(command: click.Command, args: list[str], parent: click.Context) -> None:
    """Fail if an option that takes one value is given twice. click would keep the last, and drop the first unsaid."""
    context = click.Context(command, parent, command.name)
    if isinstance(command, click.Group):
        if args and args[0] in command.commands:
            _refuse_repeats(command.commands[args[0]], args[1:], context)
        return
    _, _, given = command.make_parser(context).parse_args(list(args))
    for option, count in Counter(given).items():
        if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            context.fail(f"{max(option.opts, key=len)} takes one value, and was given {count} times.")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"nats_sinks.cli.{cmd_name.replace('-', '_')}").command
        command.name = cmd_name
        if isinstance(command, click.Group):
            _share_examples(command)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        # click suggests only among commands that are loaded.
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing:
            typed = args[0].lower()
            if close := get_close_matches(typed, names, 1, 0.7) or [each for each in names if typed in each.split("-")]:
                ctx.fail(f"No such command {args[0]!r}. Did you mean {' or '.join(map(repr, close))}?")
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(command, rest, ctx)
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:<21}", each.get_short_help_str(70)) for each in commands])

    def invoke(self, ctx: click.Context) -> Any:
        # Records hold no cycles, and modules live to the end. Collecting often, from the command's imports on, and
        # again at the exit would only walk them over and over, for a tenth of a query's time.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except (CustodyError, OSError) as error:
            if getattr(error, "errno", None) == errno.EPIPE:
                raise  # click ends quietly.
            for line in str(error).split("\n"):
                if ctx.meta.get("json_logs"):
                    logging.getLogger("nats_sinks").critical("%s", line)
                else:
                    click.echo(f"Error: {printable(line)}", err=True)
            ctx.exit(getattr(error, "exit_code", 1))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="nats-sink (nats-custody) %(version)s")
def main() -> None:
    """Keeps NATS JetStream messages in a signed, verifiable store, and ACKs only once they are durable.

    New here? Try `nats-sink demo`. Exit codes: 0 fine, 1 a failure or a fault found, 2 usage or config.
    """
