"""Runs commands beside the daemon, kills some, and notes which holds were in force by its own clock."""

import re
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from random import Random

from campaign.full.checker import Hold
from campaign.full.marked import TRACKS
from campaign.full.site import Site

_ROOT = Path(__file__).resolve().parents[2]
_PLACED = re.compile(r"Placed (hold-\w+)")
_ALARM = re.compile(r"Traceback|FAULT|fails verification|damaged")
"""No fault of the campaign damages a store, so a command that says so is wrong."""
_LONGEST_SECONDS = 600
_WHY = "--authority", "Campaign", "--reason", "Test"

_OnLine = Callable[["Command", str], None]


class Command(threading.Thread):
    def __init__(self, site: Site, words: tuple[str, ...], on_line: _OnLine | None) -> None:
        super().__init__(daemon=True)
        self.words, self.output, self._on_line, self._log = words, "", on_line, site.directory / "commands.log"
        self.process = subprocess.Popen(
            [*site.program, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=_ROOT
        )
        self._started_at = time.strftime("%X")
        self.start()

    def run(self) -> None:
        with self.process as process:
            for line in process.stdout or ():
                self.output += line
                if self._on_line:
                    self._on_line(self, line)
        with self._log.open("a") as log:
            span = f"{self._started_at} to {time.strftime('%X')}"
            log.write(f"$ {' '.join(self.words)}  # {span}, exit {process.returncode}\n{self.output}")

    def kill(self) -> bool:
        """Whether it was still running."""
        self.process.kill()
        self.join()
        return self.process.returncode < 0

    def succeeds(self) -> bool:
        self.join(_LONGEST_SECONDS)
        return not self.kill() and self.process.returncode == 0

    def complaint(self) -> str:
        return f"{' '.join(self.words[:2])} exited {self.process.returncode}: {self.output.strip()[-1500:]}"


class Operator:
    def __init__(self, stack: ExitStack, site: Site, random: Random) -> None:
        self._site, self._random = site, random
        self._commands: list[Command] = []
        self._latest: dict[str, Command] = {}
        self._releases: list[tuple[Hold, Command]] = []
        self.holds: list[Hold] = []
        stack.callback(lambda: [each.kill() for each in self._commands])

    def start(self, name: str, *options: str, on_line: _OnLine | None = None) -> Command:
        self._latest[name] = Command(self._site, (*name.split(), str(self._site.config), *options), on_line)
        self._commands.append(self._latest[name])
        return self._latest[name]

    def running(self, name: str, *options: str) -> Command:
        """The run that is under way, or else a new one."""
        latest = self._latest.get(name)
        return latest if latest and latest.is_alive() else self.start(name, *options)

    def add_hold(self) -> Command:
        """It is killed once it has said `Placed`, since it then only counts records."""
        self.note_releases()
        in_use = {hold.track for hold in self.holds if not hold.is_released}
        self.holds.append(hold := Hold(self._random.choice([each for each in TRACKS if each not in in_use] or TRACKS)))

        def note(command: Command, line: str) -> None:
            if placed := _PLACED.match(line):
                hold.id, hold.start_ns = placed[1], time.time_ns()
                command.process.kill()

        return self.start("hold add", "--where", f"track_id={hold.track}", *_WHY, on_line=note)

    def release_hold(self) -> Command | None:
        """None if there is no hold to release. The first stays for good."""
        self.note_releases()
        if not (placed := [each for each in self.holds if each.id and not each.is_released][1:]):
            return None
        hold = self._random.choice(placed)
        hold.end_ns = min(hold.end_ns, time.time_ns())
        self._releases.append((hold, command := self.start("hold release", hold.id, *_WHY)))
        return command

    def note_releases(self) -> None:
        for hold, command in self._releases:
            hold.is_released |= command.process.returncode == 0

    def finish(self) -> None:
        for command in self._commands:
            command.succeeds()
        self.note_releases()

    def endings(self) -> Counter[str]:
        words = {0: "succeeded", 1: "failed"}
        return Counter(f"{each.words[0]} {words.get(each.process.returncode, 'killed')}" for each in self._commands)

    def problems(self) -> list[str]:
        """A command may fail while something is down."""
        return [
            each.complaint() for each in self._commands if each.process.returncode > 1 or _ALARM.search(each.output)
        ]
