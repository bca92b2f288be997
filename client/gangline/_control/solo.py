"""A group of one. It needs no coordinator, since it can answer its own requests."""

from concurrent.futures import Future

from gangline import _native
from gangline._control.membership import Membership
from gangline._control.session_base import Session
from gangline_coord.protocol import messages

_CONTACT = messages.Contact("127.0.0.1", 0, "", "")


class Solo(Session):
    def _request(self, joined: Future[Membership]) -> None:
        formed = messages.Formed(
            generation_id=1,
            generation=self._next_generation,
            secret=b"",
            rank=0,
            size=1,
            local_rank=0,
            local_size=1,
            spares=0,
            beat=0,
            resumed=self._previous is not None,
            contacts=[_CONTACT],
        )

        def answer(message: messages.FromMember) -> None:
            match message:
                case messages.Arrive(_, lane, call, value=value):
                    membership.receive(messages.Release(1, lane, call, 0, [value or b""]))
                case messages.Fetch():
                    membership.receive(messages.Roster(1, [self._task(_CONTACT)]))
                case messages.Report():
                    membership.cut_off("aborted", "")  # the report itself is the verdict

        engine = _native.Generation.alone(self.settings.call_timeout)
        membership = self.membership = Membership(self.settings, formed, engine, answer, "")
        joined.set_result(membership)

    def _leave(self) -> None:
        if self.membership:
            self.membership.leave()
