"""How the members of a machine leave a job before that machine is taken away.

`gangline run --preemptible` names an empty file in GANGLINE_NOTICE, and writes to it when it gets
SIGTERM. A file needs no signal handler in the member. It also works when the coordinator is out of
reach, as it is when all machines are taken at once.

At each commit the members tell each other who has been given notice. If any has, all of them end
the generation at that commit, so nothing is rolled back and nobody starts a step that must fail.

    who has notice                          what happens
    some, and `min_size` stay               those leave
    some, and fewer stay                    those leave, and the first of them writes a checkpoint
    all, and spares are waiting             the same, but rank 0 stays for one more commit, so that
                                            the spares get the state from it
    a member that waits for a generation    it leaves. It cannot know who else has the state, so the
                                            first member of each launcher writes a checkpoint
"""

import os
from concurrent.futures import Future, wait

from gangline._control.membership import Membership
from gangline._control.session import Session
from gangline._control.settings import Settings
from gangline._ops.group import Group

_POLL_INTERVAL = 0.05  # seconds between looks at the file, while the member waits for a generation
_LAST_WAIT = 1.0  # seconds that a member with notice waits for one, if it has a state to pass on


class Drain:
    """One member's part in draining machines. Without the variable, it is never given notice."""

    def __init__(self, settings: Settings, enabled: bool = True) -> None:
        self._path = os.environ.get("GANGLINE_NOTICE") if enabled else None
        self.possible = bool(self._path)
        self.launcher = f"{settings.host}:{self._path}" if self._path else None
        self.writers: list[int] = []  # the ranks from which to pick one that writes a checkpoint
        self.state_stays = False  # this member is leaving, and knows that another has the state
        self._min_size = settings.min_size
        self._leaving = False

    def begin_generation(self, launchers: list[str | None]) -> None:
        """`launchers` has each member's `launcher`, by rank."""
        self.writers = [rank for rank, each in enumerate(launchers) if each == self.launcher]

    def vote(self, group: Group) -> bool:
        """Returns whether any member leaves at this commit. All members get the same answer."""
        leavers = [rank for rank, given in enumerate(group.exchange(self._has_notice())) if given]
        staying = group.size - len(leavers)
        if not staying and group.spares and group.size > 1:
            del leavers[0]
        if group.rank in leavers:
            self._leaving, self.state_stays = True, len(leavers) < group.size
            self.writers = leavers if staying < (self._min_size or group.size) else []
        else:
            self.writers = [rank for rank in self.writers if rank not in leavers]
        if len(leavers) == group.size:
            group.abort("every member was drained")  # for the reason given in `_decline`
        return bool(leavers)

    def join(self, session: Session, has_state: bool) -> Future[Membership] | None:
        """Asks for a place in the next generation. Returns None if the member must leave now."""
        if self._leaving or (self._has_notice() and not has_state):
            return None
        joining = session.join()
        left = _LAST_WAIT if has_state else 0.0
        while self.possible and not wait([joining], _POLL_INTERVAL).done:
            if self._has_notice() and (left := left - _POLL_INTERVAL) < 0:
                joining.add_done_callback(_decline)  # the request stands while it writes
                return None
        return joining

    def _has_notice(self) -> bool:
        try:
            return self._path is not None and os.stat(self._path).st_size > 0
        except OSError:  # the launcher has died, or this process cannot see its files
            return False


def _decline(joining: Future[Membership]) -> None:
    """Ends a generation that has formed with a member which is leaving.

    If all its members left in good order, the coordinator would take the job for finished.
    """
    if joining.exception() is None:
        joining.result().abort("it was drained")
