"""Passes on the tasks' output in whole lines, each marked with its task."""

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

_PATIENCE = 1.0  # seconds after which an unfinished line, such as a progress bar, is shown
_LONGEST_LINE = 1 << 20  # characters; a longer line is shown in pieces
_TAIL_LINES = 40
_CURSOR_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-HJKSTfhl]")  # colours end in "m", and stay
_console = threading.Lock()


def show(stream: Stream, text: str) -> None:
    """Writes whole lines. A closed pipe, as after `| head`, is no reason to stop a job."""
    with _console, contextlib.suppress(OSError, ValueError):
        file = getattr(sys, stream)
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(text.encode(encoding, "replace").decode(encoding))
        file.flush()


class Lines:
    """Cuts a byte stream into lines as a terminal would show them: a carriage return overwrites."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._cut = False  # the line so far has been shown already
        self.unfinished = ""

    def feed(self, data: bytes) -> list[str]:
        text = self.unfinished + self._decoder.decode(data)
        *lines, rest = _CURSOR_CONTROL.sub("", text).split("\n")
        self.unfinished = rest[rest.rstrip("\r").rfind("\r") + 1 :]
        if "\r" in text:
            lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        if lines and self._cut:
            self._cut = False
            lines = lines if lines[0] else lines[1:]
        return lines + self.flush() if len(self.unfinished) > _LONGEST_LINE else lines

    def flush(self) -> list[str]:
        line, self.unfinished = self.unfinished.rstrip("\r"), ""
        self._cut = self._cut or bool(line)
        return [line] if line else []


class Relay(threading.Thread):
    """Copies one pipe to its end. With a thread each, a flood in one pipe starves no other."""

    def __init__(
        self, pipe: IO[bytes], stream: Stream, prefix: str | None, log: Path | None
    ) -> None:
        """`prefix` starts each line on the console; None keeps this pipe off the console."""
        super().__init__(name="gangline-output", daemon=True)
        self._pipe, self._stream, self._prefix, self._log = pipe, stream, prefix, log
        self._tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self._orphaned = False

    def finish(self, timeout: float | None = None) -> None:
        """Waits for the rest of an ended task's output, but not for others that hold its pipe."""
        self._orphaned = True
        self.join(timeout)

    def tail(self) -> str:
        return "\n".join(line[:500] for line in self._tail.copy())

    def run(self) -> None:
        lines = Lines()
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        due = 0.0
        with self._pipe:
            while True:
                if time.monotonic() >= due:
                    self._emit(lines.flush())
                orphaned = self._orphaned
                if not readable.poll(_PATIENCE * 1000 / 4):
                    if orphaned:
                        break
                    continue
                if not (data := self._pipe.read(1 << 16)):
                    break
                self._record(data)
                was_waiting = bool(lines.unfinished)
                self._emit(finished := lines.feed(data))
                if finished or not was_waiting:
                    due = time.monotonic() + _PATIENCE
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
