"""A member's life, from its first join to its close, through any number of generations."""

import atexit
import os
import sys
from abc import ABC, abstractmethod
from concurrent.futures import Future

from gangline._control import codec
from gangline._control.errors import JoinError
from gangline._control.membership import Membership
from gangline._control.settings import Settings
from gangline_coord.protocol import limits, messages


class Session(ABC):
    """`Remote` has a coordinator, and `Solo` is a group of one."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.membership: Membership | None = None
        self.stood_by = False  # whether the job ran without it while it waited for that place
        self._previous: Membership | None = None
        self._info = codec.encode(settings.info)
        if len(self._info) > limits.MAX_INFO:
            raise ValueError(f"info takes {len(self._info)} bytes; the limit is {limits.MAX_INFO}")
        self._pid = os.getpid()
        self._closed = False
        atexit.register(self._at_exit)

    def join(self) -> Future[Membership]:
        """Gives up the current generation, if there is one, and asks for a place in the next."""
        if self._closed or os.getpid() != self._pid:
            raise JoinError("this member has closed; call gangline.join() to make a new one")
        if previous := self.membership:
            if previous is self._previous:
                raise JoinError("this member is rejoining already")
            self._previous = previous
            previous.cut_off("resize", f"generation {previous.formed.generation} ended by rejoin()")
        joined: Future[Membership] = Future()
        joined.set_running_or_notify_cancel()
        self._request(joined)
        return joined

    def release_previous(self) -> None:
        """Links close only once the coordinator knows why, or peers would report them broken."""
        if self._previous:
            self._previous.release()

    def close(self) -> None:
        """May be called again, by any thread, and then finishes whatever was left undone."""
        if os.getpid() != self._pid:
            return
        self._closed = True
        self._leave()
        self.release_previous()
        if self.membership:
            self.membership.release()
        atexit.unregister(self._at_exit)

    @abstractmethod
    def _request(self, joined: Future[Membership]) -> None:
        """Sees to it that `joined` is settled."""

    @abstractmethod
    def _leave(self) -> None:
        """Ends this member's calls, and returns when no further generation can form."""

    @property
    def _next_generation(self) -> int:
        return self._previous.formed.generation + 1 if self._previous else self.settings.generation

    def _task(self, contact: messages.Contact) -> messages.Task:
        settings = self.settings
        return messages.Task(
            settings.host, self._pid, contact, settings.role, settings.devices, self._info
        )

    def _at_exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        if uncaught is not None and self.membership and not hasattr(sys, "ps1"):
            self.membership.raised(uncaught)
        self.close()


def open_session(settings: Settings) -> Session:
    if settings.address is None:
        from gangline._control.solo import Solo

        return Solo(settings)
    from gangline._control.remote import Remote  # aiohttp is slow to load

    return Remote(settings)
