"""Finds members for a sweep: starts them, or is one of them."""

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
    """Starts `members`, or with None joins the job around it. Returns a rank and the outcome."""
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
    # Redrawn only between rows, so that drawing takes no time from a measurement.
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
    """Gives a function that can be pickled, and that calls `advance` here through a named pipe."""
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
