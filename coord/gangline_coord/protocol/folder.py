"""The files through which members find a coordinator, and agree on the next one when it is lost.

    DIR/.gangline/head/ID.BEAT   the *head*: one empty file, whose name points to a record
    DIR/.gangline/ID             a *record*: the coordinator's address and token, and the *roll* of
                                 each group, which lists the members of its latest generation

A record is written once, under a random id, and takes effect when the head is renamed to point to
it. No name of the head is ever used twice. So a rename is a compare-and-swap: it succeeds only if
nothing has changed since the head was read. The head is renamed for three reasons:

    a beat         the coordinator counts BEAT up, to show that it lives
    a generation   the coordinator records a new roll, and only then tells the members
    a takeover     a member that cannot reach the coordinator, and sees no beat, names a new one

At most one side of a partition goes on, for these reasons. None of the first four involves a clock,
so a frozen process or a wrong guess about who is dead can cost time, but cannot split the job.

1. A generation needs all its members, so it cannot go on across a partition, nor once one of them
   has asked for the next. A side can go on only in a new generation, or in one that is all its own.
2. A takeover and a generation compete for the same rename. After a takeover the old coordinator can
   start no generation, and the new one has the roll of every generation that the old one started.
   A coordinator that cannot reach the folder starts none either.
3. The new coordinator lets a group go on only once a member on its roll has come, or all of them
   are known to be dead. That member has given up the latest generation, which therefore runs
   nowhere. Members that had been left out of it cannot go on by themselves.
4. When the job ends, its files are removed. A member that was in it knows the records' `lineage`,
   and gives up if it finds none or another.
5. A newcomer cannot tell a job that is cut off whole from one that is dead, and in the end starts
   anew. By then the old generation has been stopped, as `server/lease.py` explains.

This needs the following of the file system, all of which NFS provides:

- RENAME is atomic, and a directory replaces another only if that is empty (RFC 1813, section
  3.3.14). The latter is how the first head appears.
- A rename that reports failure may have happened (rename(2), BUGS). So the new name is looked for,
  and its record is deleted only once the head is seen to point elsewhere.
- Who opens a file sees what was written before it was closed (nfs(5), "close-to-open").
- A client may cache listings, and the absence of a name (nfs(5), "Directory entry caching"). A
  stale listing only makes a rename fail, and nobody looks for a record before it exists.

Every call here may block for as long as the file server is down.
"""

import contextlib
import errno
import os
import re
import secrets
import stat
from typing import NamedTuple

import msgspec

SCHEME = "file://"
PREFIX = ".gangline"  # of every directory that holds a head and its records
VERSION = 1
TLS_VERSION = 2  # so that a member that knows no TLS does not send the token in the clear
BEAT = 0.2  # seconds between a coordinator's renames of the head
LAUNCHER = "launcher"  # the role in which `gangline run` itself is a member

_ID = re.compile("[0-9a-f]{24}")  # the name of a record


class Roll(msgspec.Struct, frozen=True):
    """The members of a group's latest generation."""

    job: str | None
    generation: int  # its number
    members: dict[str, list[int]]  # their pids, by MACHINE/PID_NAMESPACE
    finished: bool = False  # they have passed the job's final barrier
    closed: bool = False  # they have all left in good order

    @property
    def over(self) -> bool:
        return self.finished or self.closed


class Record(msgspec.Struct, frozen=True):
    """One coordinator, and the generations that it or its predecessors have started."""

    version: int
    lineage: str  # random; a takeover keeps it
    token: str  # new for each coordinator
    machine: str  # a kernel and a network namespace, as in `Contact.machine`
    loopback: str  # the coordinator's address for members of that machine
    hosts: list[str]  # its addresses for the others; empty if it listens only on loopback
    port: int
    predecessor: str | None = None  # the machine of the coordinator that this one replaced
    rolls: dict[str, Roll] = {}  # by group
    lease: float = 0.0  # seconds for which it goes on without the folder; 0 for no limit
    embargo: float = 0.0  # seconds for which its predecessor's generations may still run

    @property
    def tls(self) -> bool:
        """Whether the coordinator has a certificate, which then goes with its token."""
        return self.version == TLS_VERSION


class Head(NamedTuple):
    """What the head was called at one moment, and the record that it pointed to."""

    id: str
    beat: int  # 0 until the coordinator has started
    record: Record | None  # None if it is missing, damaged or of another version

    @property
    def name(self) -> str:
        return f"{self.id}.{self.beat}"


class Folder:
    """The directory with one head and its records. Its methods raise `OSError`."""

    def __init__(self, path: str) -> None:
        own = os.path.basename(path.rstrip("/")).startswith(PREFIX)
        self.path = path if own else os.path.join(path, PREFIX)
        self._heads = os.path.join(self.path, "head")

    def read(self, earlier: Head | None = None) -> Head | None:
        """Returns the head, or None if there is none. `earlier` saves reading a record twice."""
        head = None
        while True:
            try:
                _check_private(self.path, os.lstat(self.path))
                names = os.listdir(self._heads)
            except FileNotFoundError:
                self._forget_absence()
                return None
            if not names:
                return None
            id, _, beat = names[0].partition(".")
            if not beat.isdecimal():
                raise OSError(f"{self._heads} has files that are not Gangline's; remove it")
            if head and head.id == id:  # the record was not just replaced, but is unreadable
                return head
            known = earlier.record if earlier and earlier.id == id else None
            head = Head(id, int(beat), known or self._read_record(id))
            if head.record:
                return head

    def claim(self, head: Head | None, record: Record, beat: int) -> Head | None:
        """Makes `record` the current one, unless the folder no longer has `head`."""
        new = Head(secrets.token_hex(12), beat, record)
        if head is None:
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            _check_private(self.path, os.lstat(self.path))
        try:
            with open(os.path.join(self.path, new.id), "xb", opener=_open_private) as file:
                file.write(msgspec.json.encode(record))
        except FileNotFoundError:  # the job has just ended
            return None
        except OSError:
            self._discard(new.id)
            raise
        if self._move(head, new) if head else self._create(new):
            if head:
                self._discard(head.id)
            return new
        now = self.read()
        if now and now.name == new.name:
            return new
        # A listing that still shows the old head is stale, and cannot tell who has won.
        if now and now.id != new.id and (head is None or now.name != head.name):
            self._discard(new.id)
        elif now is None and head:  # the job has ended, and the record would keep its directory
            self._discard(new.id)
            with contextlib.suppress(OSError):
                os.rmdir(self.path)
        return None

    def beat(self, head: Head) -> Head | None:
        """Counts the head up, unless the folder no longer has it."""
        new = head._replace(beat=head.beat + 1)
        return new if self._move(head, new) else None

    def remove(self, head: Head) -> None:
        """Removes the head and all that goes with it, unless the folder no longer has it."""
        with contextlib.suppress(OSError):
            names = os.listdir(self.path)  # first, since later files may be the next job's
            os.unlink(os.path.join(self._heads, head.name))
            for name in names:
                if _ID.fullmatch(name):
                    self._discard(name)
                elif name.startswith("draft-"):
                    self._discard_draft(os.path.join(self.path, name))
            os.rmdir(self._heads)
            os.rmdir(self.path)

    def _forget_absence(self) -> None:
        """Makes NFS look for the head again: it checks its cache of a folder that is opened."""
        for path in (os.path.dirname(self.path), self.path):
            with contextlib.suppress(OSError):
                os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))

    def _read_record(self, id: str) -> Record | None:
        path = os.path.join(self.path, id)
        try:
            with open(path, "rb", opener=_open_private) as file:
                _check_private(path, os.fstat(file.fileno()))
                record = msgspec.json.decode(file.read(), type=Record)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return record if record.version in (VERSION, TLS_VERSION) else None

    def _move(self, old: Head, new: Head) -> bool:
        target = os.path.join(self._heads, new.name)
        try:
            os.rename(os.path.join(self._heads, old.name), target)
        except FileNotFoundError:
            return os.path.lexists(target)
        return True

    def _create(self, head: Head) -> bool:
        draft = os.path.join(self.path, f"draft-{head.name}")
        try:
            os.mkdir(draft, 0o700)
            os.close(_open_private(os.path.join(draft, head.name), os.O_CREAT | os.O_WRONLY))
            os.rename(draft, self._heads)
        except OSError as error:
            self._discard_draft(draft)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                raise
        # The rename may have happened though it failed, or have moved a draft that was emptied.
        return os.path.lexists(os.path.join(self._heads, head.name))

    def _discard(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.path, name))

    def _discard_draft(self, draft: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(draft, draft.rpartition("draft-")[2]))
        with contextlib.suppress(OSError):
            os.rmdir(draft)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _check_private(path: str, status: os.stat_result) -> None:
    """Refuses what another user could have written, or could read the token from."""
    if status.st_uid != os.geteuid():
        problem = f"belongs to user {status.st_uid}, and this is user {os.geteuid()}"
    elif stat.S_ISLNK(status.st_mode):
        problem = "is a symbolic link"
    elif status.st_mode & 0o077:
        problem = f"is open to other users (mode {stat.S_IMODE(status.st_mode):o})"
    else:
        return
    raise PermissionError(f"{path} {problem}; remove it, or meet in another folder")
