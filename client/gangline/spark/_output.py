"""Carries what the tasks write to standard output and error to the driver, through the coordinator.

The task's descriptors are redirected, so that the lines of logging handlers and of native libraries
are carried too. They go to a temporary file, which a thread follows. A pipe would block a library
that writes much while it holds the GIL, since that thread could not empty it.
"""

import codecs
import contextlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gangline.launch._coordinator.topic import Topic

_log = logging.getLogger("gangline.spark")

_INTERVAL = 0.2  # seconds between a task's looks at its file
_CHUNK = 32 << 10  # bytes that are read at once. A longer line is split


@dataclass(frozen=True)
class Lines:
    rank: int
    first: int  # the number of the first line in this task's output, which shows repeats and gaps
    texts: list[str]


def _topic(address: str, token: str | None, stage: str) -> Topic[Lines]:
    return Topic(address, token, f"{stage}/output", Lines)


@contextlib.contextmanager
def sent_to_driver(address: str, token: str | None, stage: str, rank: int) -> Iterator[None]:
    """Sends this process's output for the length of the block. The executor's log gets it too."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile("a+b"))
        originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        for original in originals.values():
            stack.callback(os.close, original)
        sender = _Sender(_topic(address, token, stage), rank, file.fileno(), originals[2])
        sender.start()
        stack.callback(sender.finish)
        _flush()
        for descriptor, original in originals.items():
            os.dup2(file.fileno(), descriptor)
            stack.callback(os.dup2, original, descriptor)
        stack.callback(_flush)
        yield


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


class _Sender(threading.Thread):
    def __init__(self, topic: Topic[Lines], rank: int, file: int, log: int) -> None:
        super().__init__(name="gangline-output", daemon=True)
        self._topic, self._rank = topic, rank
        self._file, self._log = file, log
        self._over = threading.Event()
        self._offset = self._count = 0
        self._unfinished = b""  # the start of a line
        # A long line may be split inside a character.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reachable = True

    def run(self) -> None:
        while not self._over.wait(_INTERVAL):
            self._reachable = True
            self._catch_up()
        self._catch_up()
        self._send(self._unfinished.splitlines())

    def finish(self) -> None:
        self._over.set()
        self.join()

    def _catch_up(self) -> None:
        end = os.fstat(self._file).st_size  # a child process may go on writing for ever
        while self._offset < end and (chunk := os.pread(self._file, _CHUNK, self._offset)):
            self._offset += len(chunk)
            with contextlib.suppress(OSError):
                os.write(self._log, chunk)
            # A carriage return ends a line too, so a progress bar comes as a line for each update.
            lines = (self._unfinished + chunk).splitlines(keepends=True)
            whole = lines[-1].endswith((b"\n", b"\r")) or len(lines[-1]) >= _CHUNK
            self._unfinished = b"" if whole else lines.pop()
            self._send([line for line in lines if line != b"\r"])

    def _send(self, lines: list[bytes]) -> None:
        texts = [self._decoder.decode(line).rstrip("\r\n") for line in lines]
        if texts and self._reachable:
            try:
                self._topic.post(Lines(self._rank, self._count, texts))
            except OSError:
                self._reachable = False  # the log still has these lines
        self._count += len(texts)


class Receiver:
    """Gives each line of a stage's tasks to `on_output`, in the driver."""

    def __init__(
        self, address: str, token: str | None, stage: str, on_output: Callable[[int, str], object]
    ) -> None:
        self._topic = _topic(address, token, stage)
        self._on_output = on_output
        self._counts: dict[int, int] = {}  # of the lines so far, by rank

    def read(self) -> list[Lines]:
        """May raise `OSError`, which `deliver` could not tell from an error of the callback."""
        return self._topic.read()

    def deliver(self, notes: list[Lines]) -> None:
        for lines in notes:
            missed = lines.first - self._counts.get(lines.rank, 0)
            if missed < 0:
                continue  # the note was posted twice
            if missed:
                _log.warning(
                    "%d lines of rank %d are only in its executor's log", missed, lines.rank
                )
            self._counts[lines.rank] = lines.first + len(lines.texts)
            for text in lines.texts:
                self._on_output(lines.rank, text)
