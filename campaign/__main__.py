"""The command line. Progress and a summary go to stderr, and JSON to stdout. Exits 1 if the product failed."""

import argparse
import json
import signal
import sys
from pathlib import Path
from typing import Any

from campaign.faults import NAMES
from campaign.full.faults import ALL as FULL_FAULTS
from campaign.full.leg import Settings as FullSettings
from campaign.full.run import run as run_full
from campaign.losses.faults import ALL as LOSS_FAULTS
from campaign.losses.run import run as run_losses
from campaign.run import RETENTION_SHARES, Settings, run
from campaign.soak import soak
from campaign.verdict import COUNTS

_LEG_MESSAGES = 1_700_000
_FULL_MUTATIONS = "ack-first", "ignore-holds", "erase-early", "ignore-followers", "forget-old-routes", "trust-unmarked"


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m campaign", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    campaign = commands.add_parser("run", help="inject faults, then compare the stores with what was published")
    campaign.add_argument("--messages", type=int, default=5_000_000)
    campaign.add_argument("--faults", type=int, default=510, help="one that does not take effect is not counted")
    campaign.add_argument("--mutate", choices=["ack-first", "no-sync"], help="break the daemon, to see the run fail")
    campaign.add_argument("--only", action="append", default=[], choices=NAMES, help="just these faults; repeatable")
    campaign.add_argument("--retention", action="append", choices=list(RETENTION_SHARES), help="just these streams")
    soaking = commands.add_parser("soak", help="check that memory, descriptors, threads and tasks stay flat")
    soaking.add_argument("--minutes", type=float, default=15)
    losing = commands.add_parser("losses", help="lose messages, then compare what is reported with the truth")
    losing.add_argument("--faults", type=int, default=220)
    losing.add_argument("--only", action="append", default=[], choices=list(LOSS_FAULTS), help="just these; repeatable")
    full = commands.add_parser("full", help="inject faults with routes, followers, a cold tier, holds and retention on")
    full.add_argument("--messages", type=_count, default=20_000_000)
    full.add_argument("--faults", type=_count, default=2000, help="one that does not take effect is not counted")
    full.add_argument("--legs", type=_count, help="each has its own servers and verdict; by default 12 for 20 million")
    full.add_argument("--at-once", type=_count, default=3, help="how many legs run together")
    full.add_argument("--results", type=Path, help="add a line of JSON to this file as each leg ends")
    full.add_argument("--mutate", choices=_FULL_MUTATIONS, help="break the product, to see the run fail")
    full.add_argument("--only", action="append", default=[], choices=list(FULL_FAULTS), help="just these; repeatable")
    for command in campaign, soaking, losing, full:
        command.add_argument("--seed", type=int, default=1)
        command.add_argument("--store", choices=["file", "postgres", "both"], default="both")
        command.add_argument("--logs", type=Path, help="keep the daemons' and servers' logs in this directory")
    arguments = parser.parse_args()
    if getattr(arguments, "mutate", None) == "no-sync" and arguments.store == "postgres":
        parser.error("no-sync needs the file store: a database does its own syncing")
    return arguments


def _leg_lines(result: dict[str, Any]) -> list[str]:
    rows = [["stream", *COUNTS]]
    rows += [
        [each.get("stream", "all"), *(f"{each[count]:,}" for count in COUNTS)] for each in [*result["legs"], result]
    ]
    lines = [
        row[0].ljust(19) + "".join(f"{cell:>{max(9, len(name))}} " for name, cell in zip(COUNTS, row[1:], strict=True))
        for row in rows
    ]
    for leg in result["legs"]:
        notes = [f"full disk by {leg['full_disk']}"] if leg["full_disk"] else []
        notes += [f"{starts} starts failed for want of NATS"] if (starts := leg["failed_starts"].total()) else []
        lines += [f"{leg['stream']}: {note}" for note in notes + leg["problems"]]
    return [*lines, *result.get("not_flat", [])]


def _summary(result: dict[str, Any]) -> str:
    if "legs" in result:
        lines = _leg_lines(result)
    else:
        lines = [*result["problems"], ", ".join(f"{count:,} {name}" for name, count in result["counts"].items())]
    word = "PASSED" if result["ok"] else "FAILED"
    return "\n".join([*lines, f"{word}: seed {result['seed']}, {result['faults']} faults, {result['seconds']} s"])


def main() -> int:
    arguments = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that servers, mounts and scratch files go.
    sys.setswitchinterval(0.001)  # The proxies' threads wait this long behind a publisher.
    stores = ["file", "postgres"] if arguments.store == "both" else [arguments.store]
    if arguments.command == "soak":
        result = soak(arguments.seed, arguments.minutes, stores, arguments.logs)
    elif arguments.command == "losses":
        result = run_losses(arguments.seed, arguments.faults, stores, arguments.only, arguments.logs)
    elif arguments.command == "full":
        whole = FullSettings(
            seed=arguments.seed,
            messages=arguments.messages,
            faults=arguments.faults,
            with_database="postgres" in stores,
            only=tuple(arguments.only),
            mutation=arguments.mutate or "none",
            logs=arguments.logs,
        )
        legs = arguments.legs or -(-arguments.messages // _LEG_MESSAGES)
        result = run_full(whole, legs, arguments.at_once, arguments.results)
    else:
        settings = Settings(
            seed=arguments.seed,
            messages=arguments.messages,
            faults=arguments.faults,
            stores=stores,
            retentions=list(dict.fromkeys(arguments.retention or RETENTION_SHARES)),
            only=arguments.only,
            mutation=arguments.mutate or "none",
            logs=arguments.logs,
        )
        result = run(settings)
    print(_summary(result), file=sys.stderr)
    print(json.dumps(result))
    return 0 if result["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
