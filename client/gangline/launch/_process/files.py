"""Descriptors that are there however the process was started."""

import contextlib
import os
import tempfile
from typing import IO

from gangline_coord.protocol.memory_file import memory_file


def fill_standard_descriptors() -> None:
    """Puts /dev/null in the place of a standard descriptor that is closed, as by `>&-`.

    Otherwise the next file or pipe would get that number, and a child would take it for its stdout.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def unnamed_file() -> IO[bytes]:
    """Returns a file with no name for a child to inherit, in memory if no folder can be written."""
    fill_standard_descriptors()
    with contextlib.suppress(OSError):
        return tempfile.TemporaryFile()
    return open(memory_file("gangline"), "w+b")
