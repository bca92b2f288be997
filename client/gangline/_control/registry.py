"""Lets `gangline status` find the coordinators that this user's processes are using.

Each member and each launcher keeps its coordinator's address and token in a file that exists only
in memory, and that others reach through /proc. The kernel shows a process's files to its own user
alone, and frees them when it dies. So no token can be read by another user, nothing is left of a
dead job, and a job whose processes are frozen is still found.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from gangline_coord.protocol.access import this_machine
from gangline_coord.protocol.memory_file import memory_file

_NAME = "gangline-job"


class Entry(msgspec.Struct, frozen=True):
    address: str  # never a folder
    token: str | None
    group: str | None  # None if all groups there are this process's
    machine: str  # the address means nothing in another network namespace
    pid: int


@contextmanager
def registered(address: str, token: str | None, group: str | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # a job that cannot be listed can still run
            file = memory_file(_NAME)
            stack.callback(os.close, file)
            os.fchmod(file, 0o400)
            entry = Entry(address, token, group, this_machine(), os.getpid())
            os.write(file, msgspec.json.encode(entry))
        yield


def find_entries() -> list[Entry]:
    """Returns the entries of this user's processes in this network namespace, by pid."""
    entries: set[Entry] = set()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):  # the process has ended, or hides its files
            if os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                # A forked child has its parent's entry, and may outlive the job.
                entries.update(each for each in _entries_of(int(pid)) if each.pid == int(pid))
    here = this_machine()
    return sorted((each for each in entries if each.machine == here), key=lambda each: each.pid)


def _entries_of(pid: int) -> Iterator[Entry]:
    for file in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError, msgspec.DecodeError):  # it has been closed, or is being written
            if os.readlink(file).startswith(f"/memfd:{_NAME} "):
                yield msgspec.json.decode(file.read_bytes(), type=Entry)
