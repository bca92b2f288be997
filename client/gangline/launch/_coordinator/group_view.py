"""Reduces the coordinator's status to what the launcher needs to know about one group."""

import os
import socket
from collections.abc import Sequence

import msgspec

from gangline._control.errors import GroupAborted, aborted
from gangline.launch._coordinator.status_client import fetch_status
from gangline_coord.protocol.status import GroupStatus

_TIMEOUT = 2.0
_RECENT = 10.0  # seconds; a pid from an older verdict may belong to another process by now


class Verdict(msgspec.Struct, frozen=True):
    """The coordinator's statement of why a generation ended."""

    reason: str
    message: str
    detail: str = ""
    rank: int | None = None
    generation: int = 0

    def error(self) -> GroupAborted:
        return aborted(**msgspec.structs.asdict(self))


class GroupView(msgspec.Struct, frozen=True):
    """The state of one group. Its processes are given by pid, and only those on this host."""

    verdict: Verdict | None = None  # on the latest generation, if that has failed
    finished: bool = False
    members: Sequence[int] = ()
    spares: Sequence[int] = ()
    frozen: Sequence[int] = ()  # expelled for missing their heartbeats, and not back since


def read_group(address: str, token: str | None, group: str, job: str | None) -> GroupView:
    """Raises `Refused` for a wrong token, and another `OSError` if no coordinator answers."""
    groups = fetch_status(address, token, group, timeout=_TIMEOUT).groups
    return _view(groups[0], job) if groups else GroupView()


def _view(group: GroupStatus, job: str | None) -> GroupView:
    host = os.environ.get("GANGLINE_HOST") or socket.gethostname()
    ours = job in (None, group.job)
    history = [past for past in group.history if job in (None, past.job)]
    here = [member for member in group.members if ours and member.host == host]
    verdict = None
    live = ours and group.generation is not None
    if history and not live and (last := history[-1]).reason not in ("closed", "resize"):
        verdict = Verdict(last.reason, last.message, last.detail, last.rank, last.generation)
    silent = {
        past.pid
        for past in history
        if past.reason == "unresponsive" and past.pid and past.host == host and past.ago < _RECENT
    }
    return GroupView(
        verdict,
        finished=ours and group.state == "finished",
        members=[m.pid for m in here if m.rank is not None or m.state == "rejoining"],
        spares=[m.pid for m in here if m.state == "spare"],
        frozen=sorted(silent - {member.pid for member in here}),
    )
