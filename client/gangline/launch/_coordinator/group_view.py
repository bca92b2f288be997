"""Reduces the coordinator's status to what the launcher needs to know about one group.

The launcher gives each start of a task a *label*, which its members pass on to the coordinator. So
one status tells any launcher about the tasks of all machines, in the coordinator's order of events.
"""

import contextlib
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from gangline._control.errors import GroupAborted, aborted
from gangline.launch._coordinator.status_client import fetch_status
from gangline_coord.protocol.status import GroupStatus, MemberStatus, PastGeneration

LABEL_VARIABLE = "GANGLINE_LABEL"
_TIMEOUT = 2.0
_RECENT = 10.0  # seconds; the member of an older verdict may have come back, and left in good order


class Verdict(msgspec.Struct, frozen=True):
    """The coordinator's statement of why a generation ended."""

    reason: str
    message: str
    detail: str = ""
    rank: int | None = None
    generation: int = 0

    def error(self) -> GroupAborted:
        return aborted(**msgspec.structs.asdict(self))


class Silence(NamedTuple):
    """How long a member has sent no heartbeat, and how long it may."""

    seconds: float
    liveness: float | None  # None from a coordinator of release 0.1


class GroupView(msgspec.Struct, frozen=True):
    """The state of one group. Its processes are given by their labels."""

    verdict: Verdict | None = None  # on the latest generation, if that has failed
    generation: int = 0  # the latest
    finished: bool = False
    members: Sequence[str] = ()
    spares: Sequence[str] = ()
    frozen: Sequence[str] = ()  # expelled for missing their heartbeats, and not back since
    finishers: Sequence[str] = ()  # the members of the generation that finished the job
    silences: Mapping[str, Silence] = {}  # of the members
    silences_by_rank: Mapping[int, Silence] = {}  # the same, for a runner that gives no labels


def read_group(address: str, token: str | None, group: str, job: str | None) -> GroupView:
    """Raises `Refused` for a wrong token, and another `OSError` if no coordinator answers."""
    groups = fetch_status(address, token, group, timeout=_TIMEOUT).groups
    return _view(groups[0], job) if groups else GroupView()


def follow_job(address: str, token: str | None, group: str, job: str) -> GroupView:
    """Like `read_group`, but follows an elastic script that gives each run its own group."""
    view = read_group(address, token, group, job)
    if view.members and not view.finished:
        return view
    groups = fetch_status(address, token, timeout=_TIMEOUT).groups
    latest = min((each for each in groups if each.job == job), key=_idle_time, default=None)
    if latest is None or latest.name == group:
        return view
    other = _view(latest, job)
    # The other group may be only a side task of the script, so its end never ends the job.
    finished = view.finished and other.finished
    return msgspec.structs.replace(
        view,
        generation=other.generation,
        members=other.members,
        spares=other.spares,
        finished=finished,
        finishers=other.finishers if finished else (),
    )


def _idle_time(group: GroupStatus) -> float:
    if group.state in ("running", "forming"):
        return -1.0
    return 0.0 if group.generation is not None or not group.history else group.history[-1].ago


def _view(group: GroupStatus, job: str | None) -> GroupView:
    ours = job in (None, group.job)
    history = [past for past in group.history if job in (None, past.job)]
    present = group.members if ours else []
    verdict = None
    live = ours and group.generation is not None
    if history and not live and (last := history[-1]).reason not in ("closed", "resize"):
        verdict = Verdict(last.reason, last.message, last.detail, last.rank, last.generation)
    silent = (past for past in history if past.reason == "unresponsive" and past.ago < _RECENT)
    return GroupView(
        verdict,
        generation=(group.generation or 0) if live else history[-1].generation if history else 0,
        finished=ours and group.state == "finished",
        members=_labels(m for m in present if m.rank is not None or m.state == "rejoining"),
        spares=_labels(m for m in present if m.state == "spare"),
        frozen=sorted(set(_labels(silent)) - set(_labels(present))),
        finishers=group.finishers if ours else (),
        silences={
            label: Silence(m.silent, m.liveness)
            for m in present
            if m.rank is not None
            for label in _labels([m])
        },
        silences_by_rank={
            m.rank: Silence(m.silent, m.liveness)
            for m in present
            if m.rank is not None and m.state != "left"
        },
    )


def _labels(rows: Iterable[MemberStatus | PastGeneration]) -> list[str]:
    return [label for row in rows if (label := row.label or _local_label(row.host, row.pid))]


def _local_label(host: str | None, pid: int | None) -> str | None:
    """Finds the label of a process on this host, as release 0.1 does not pass labels on."""
    if host == (os.environ.get("GANGLINE_HOST") or socket.gethostname()):
        with contextlib.suppress(OSError):
            for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                name, _, value = os.fsdecode(entry).partition("=")
                if name == LABEL_VARIABLE:
                    return value
    return None
