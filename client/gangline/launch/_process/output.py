"""Copies the tasks' output to the console and to log files.

The console gets whole lines, each prefixed with its task's name, so that the tasks cannot garble
each other's output. A log file gets its task's bytes unchanged.
"""

import codecs
import collections
import contextlib
import re
import select
import sys
import threading
import time
from pathlib import Path
from typing import IO, Literal

Stream = Literal["stdout", "stderr"]

_FLUSH_AFTER = 1.0  # seconds after which an unfinished line, such as a progress bar, is shown
_LONGEST_LINE = 1 << 20  # characters; a longer line is shown in pieces
_TAIL_LINES = 40
_CURSOR_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-HJKSTfhl]")  # colours end in "m", and stay
_console = threading.Lock()


def show(stream: Stream, text: str) -> None:
    """Writes to the console. Errors are ignored, so that `| head` does not stop a job."""
    with _console, contextlib.suppress(OSError, ValueError):
        file = getattr(sys, stream)
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(text.encode(encoding, "replace").decode(encoding))
        file.flush()


class LineSplitter:
    """Splits bytes into lines. As on a terminal, a carriage return overwrites the line."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._partly_shown = False  # the line so far has been shown already
        self.unfinished = ""

    def feed(self, data: bytes) -> list[str]:
        text = self.unfinished + self._decoder.decode(data)
        *lines, rest = _CURSOR_CONTROL.sub("", text).split("\n")
        self.unfinished = rest[rest.rstrip("\r").rfind("\r") + 1 :]
        if "\r" in text:
            lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        if lines and self._partly_shown:
            self._partly_shown = False
            lines = lines if lines[0] else lines[1:]
        return lines + self.flush() if len(self.unfinished) > _LONGEST_LINE else lines

    def flush(self) -> list[str]:
        """Returns the unfinished line, if there is one, so that it can be shown now."""
        line, self.unfinished = self.unfinished.rstrip("\r"), ""
        self._partly_shown = self._partly_shown or bool(line)
        return [line] if line else []


class Relay(threading.Thread):
    """Copies one pipe until it closes. Each has a thread, so a flood in one starves no other."""

    def __init__(
        self, pipe: IO[bytes], stream: Stream, prefix: str | None, log: Path | None
    ) -> None:
        """`prefix` starts each line on the console; None keeps this pipe off the console."""
        super().__init__(name="gangline-output", daemon=True)
        self._pipe, self._stream, self._prefix, self._log = pipe, stream, prefix, log
        self._tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self._task_ended = False

    def finish(self, timeout: float | None = None) -> None:
        """Waits until the output of a task that has ended is all passed on.

        Some other process may still hold the pipe open, so a short silence also counts as the end.
        """
        self._task_ended = True
        self.join(timeout)

    def tail(self) -> str:
        return "\n".join(line[:500] for line in self._tail.copy())

    def run(self) -> None:
        lines = LineSplitter()
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        due = 0.0
        with self._pipe:
            while True:
                if time.monotonic() >= due:
                    self._emit(lines.flush())
                task_ended = self._task_ended
                if not readable.poll(_FLUSH_AFTER * 1000 / 4):
                    if task_ended:
                        break
                    continue
                if not (data := self._pipe.read(1 << 16)):
                    break
                self._record(data)
                was_waiting = bool(lines.unfinished)
                self._emit(finished := lines.feed(data))
                if finished or not was_waiting:
                    due = time.monotonic() + _FLUSH_AFTER
        self._emit(lines.flush())

    def _record(self, data: bytes) -> None:
        try:
            if self._log:
                with self._log.open("ab") as log:
                    log.write(data)
        except OSError as error:
            show("stderr", f"gangline: cannot write to {self._log}: {error.strerror}\n")
            self._log = None

    def _emit(self, lines: list[str]) -> None:
        self._tail.extend(lines)
        if lines and self._prefix is not None:
            show(self._stream, "".join(f"{self._prefix}{line}\n" for line in lines))
