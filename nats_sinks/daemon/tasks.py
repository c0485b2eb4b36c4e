"""Background tasks whose first failure ends whatever is being waited for."""

import asyncio
from collections.abc import Coroutine
from typing import Any

Work = Coroutine[Any, Any, object]


class Tasks:
    """A set of tasks. Unlike a TaskGroup, it outlives one wait, so that a shutdown can go step by step."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[object]] = set()
        self._failed = asyncio.Event()
        self._error: BaseException | None = None

    def start(self, *work: Work) -> None:
        for task in map(asyncio.create_task, work):
            task.add_done_callback(self._ended)
            self._running.add(task)

    def _ended(self, task: asyncio.Task[object]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._error = self._error or error
            self._failed.set()

    async def until_one_ends(self, *work: Work) -> None:
        tasks = [asyncio.create_task(each) for each in (*work, self._failed.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await _cancel(tasks)
        if self._error:
            raise self._error
        for task in done:
            task.result()

    async def cancel(self) -> None:
        await _cancel(list(self._running))


async def all_of(*work: Work) -> None:
    """Wait for all of it. The first failure cancels the rest, and is raised as it is."""
    tasks = list(map(asyncio.create_task, work))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        await _cancel(tasks)
    for error in filter(None, [task.exception() for task in done]):
        raise error


async def _cancel(tasks: list[asyncio.Task[object]]) -> None:
    """Cancel the tasks until they end. It repeats, because nats-py can swallow a cancellation."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.1)
