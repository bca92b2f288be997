"""Runs a sweep, either on members that it starts or as one member of an existing job."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import gangline

from .sweep import Outcome, Plan, sweep

_Advance = Callable[[], object]


def run(plan: Plan, members: int | None, transport: str | None) -> tuple[int, Outcome]:
    """Starts so many `members` here, or joins the job in the environment if that is None.

    Returns this process's rank, which is 0 if it started the members, and the outcome.
    """
    settings = {"GANGLINE_TRANSPORT": transport} if transport else {}
    with _progress_bar(len(plan.steps())) as advance, _environment(settings):
        if members is None:
            with gangline.join() as group:
                return group.rank, sweep(group, plan, advance)
        with _callable_from_members(advance) as remote:
            return 0, gangline.run(sweep, n=members, args=(plan, remote))[0]


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[_Advance]:
    console = Console(stderr=True)
    # The bar is redrawn only between rows, so that drawing does not disturb a measurement.
    with Progress(
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("Measuring", total=total)
        yield partial(progress.update, task, advance=1, refresh=True)


@contextlib.contextmanager
def _callable_from_members(advance: _Advance) -> Iterator[_Advance]:
    """Yields a function that members can be sent. It calls `advance` here, through a named pipe."""
    with tempfile.TemporaryDirectory(prefix="gangline-bench-") as directory:
        path = Path(directory, "progress")
        os.mkfifo(path)
        with path.open("r+b", buffering=0) as pipe:

            def relay() -> None:
                while pipe.read(1) == b"+":
                    advance()

            thread = threading.Thread(target=relay)
            thread.start()
            try:
                yield partial(path.write_bytes, b"+")
            finally:
                pipe.write(b".")
                thread.join()


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
