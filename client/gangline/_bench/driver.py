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

from .sweep import GANGLINE, WITHOUT_IPC, Outcome, Plan, sweep

_IPC = "GANGLINE_CUDA_IPC"

_Advance = Callable[[], object]


def run(plan: Plan, members: int | None, transport: str | None) -> tuple[int, Outcome]:
    """Starts `members`, or with None joins the job around it. Returns a rank and the outcome."""
    passes = {GANGLINE: {"GANGLINE_TRANSPORT": transport} if transport else {}}
    if plan.device == "cuda" and os.environ.get(_IPC) != "0":
        passes[WITHOUT_IPC] = passes[GANGLINE] | {_IPC: "0"}
        if members is None:  # a group of its own, since slower members may still be in the first
            group = os.environ.get("GANGLINE_GROUP", "default")
            passes[WITHOUT_IPC]["GANGLINE_GROUP"] = f"{group}-without-ipc"
    outcomes = []
    with _progress_bar(len(passes) * len(plan.steps())) as advance:
        for name, settings in passes.items():
            with _environment(settings):
                rank, outcome = _sweep_once(plan, name, members, advance)
            if outcome.refusal:
                return rank, outcome
            outcomes.append(outcome)
    outcomes[0].rows = [row for outcome in outcomes for row in outcome.rows]
    return rank, outcomes[0]


def _sweep_once(
    plan: Plan, name: str, members: int | None, advance: _Advance
) -> tuple[int, Outcome]:
    if members is None:
        with gangline.join() as group:
            return group.rank, sweep(group, plan, name, advance)
    with _callable_from_members(advance) as remote:
        return 0, gangline.run(sweep, n=members, args=(plan, name, remote))[0]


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
