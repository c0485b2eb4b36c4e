"""Prints losses, as `coverage` and `accept-loss` list them."""

from typing import Any

from nats_sinks.cli.output import plural, say
from nats_sinks.common import ranges
from nats_sinks.common.times import format_time

_MAX_LINES = 20


def some_ranges(spans: list[ranges.Range], total: int, shown: int) -> str:
    """`spans` may be only the first of `total`."""
    more = f" and {plural(total - shown, 'more range')}" if total > shown else ""
    return ranges.describe(spans[:shown], shown) + more


def describe_loss(loss: dict[str, Any]) -> str:
    after, before = (format_time(loss[name], "seconds") for name in ("after_ns", "before_ns"))
    when = f"at {after}" if after == before else f"between {after} and {before}"
    if loss["count"] is None:
        return (
            f"{loss['stream']} was recreated or restored {when}, and what it held beyond #{loss['beyond']} is not known"
        )
    count = plural(loss["count"], "message") if loss["exact"] else f"up to {plural(loss['count'], 'message')}"
    which = some_ranges(loss["sequences"], loss["range_count"], 5)
    return f"{count} of {loss['stream']} never reached custody: {which}. Published {when}"


def print_losses(losses: list[dict[str, Any]], total: int) -> None:
    """Those that nobody has accepted come last, and are the last to be left out."""
    shown = sorted(losses, key=lambda loss: not loss["accepted"])[-_MAX_LINES:]
    if total > len(shown):
        say(f"NOTE  {plural(total - len(shown), 'earlier loss is', 'earlier losses are')} not shown: try --until.")
    for loss in shown:
        if accepted := loss["accepted"]:
            by = f"{format_time(accepted['at_ns'], 'seconds')} by {accepted['authority']}: {accepted['reason']}"
            say(f"ACCEPTED: {describe_loss(loss)}. Accepted {by}.", color="yellow")
        else:
            say(f"{'MISSING' if loss['exact'] else 'POSSIBLY MISSING'}: {describe_loss(loss)}.", color="red")
    if not all(loss["accepted"] for loss in shown):
        say("Find the cause, then enter the loss as known with `nats-sink accept-loss CONFIG`.")
