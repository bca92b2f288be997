"""The blocking API."""

from collections.abc import Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

from gangline._control.membership import Membership
from gangline._control.session import Session, open_session
from gangline._control.settings import Options, resolve
from gangline._ops import collectives, control_calls
from gangline._ops.group_base import GroupBase, TaskInfo

T = TypeVar("T")


class Group(GroupBase):
    """This process's place in one generation of a group.

    All members make the same calls in the same order. When one of them fails, the others' current
    or next call raises `GroupAborted`. A call's `timeout` is in seconds, and its default is the
    `call_timeout` setting.
    """

    def task_infos(self) -> list[TaskInfo]:
        """Returns what each member said of itself on joining, in rank order."""
        return self._task_infos()

    def barrier(self, name: str | None = None, *, timeout: float | None = None) -> None:
        """Waits for every member. If it returns on one, it returns on all."""
        self._lane.call(timeout, control_calls.barrier, name)

    def exchange(self, value: object, *, timeout: float | None = None) -> list[Any]:
        """Returns every member's `value`, in rank order."""
        return self._lane.call(timeout, control_calls.exchange, value)

    def all_reduce(
        self,
        x: T,
        op: str = "sum",
        *,
        out: Any = None,
        compress: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """Combines an array, or a list of them, across members: in place, or else into `out`."""
        if out is None and compress is None and timeout is None:
            try:
                if self._reduce_plainly(x, op):
                    return x
            except BaseException as error:
                raise self._lane.explain(error) from None
        result: T = self._lane.call(timeout, collectives.all_reduce, x, op, out, compress)
        return result

    def broadcast(self, x: T, root: int = 0, *, timeout: float | None = None) -> T:
        """Overwrites an array, or a list of them, with the root's."""
        result: T = self._lane.call(timeout, collectives.broadcast, x, root)
        return result

    def all_gather(self, x: Any, *, timeout: float | None = None) -> Any:
        """Returns every member's array, joined along axis 0, on which they may differ."""
        return self._lane.call(timeout, collectives.all_gather, x)

    def reduce_scatter(self, x: Any, op: str = "sum", *, timeout: float | None = None) -> Any:
        """Returns this member's part of the combined array, split as by `numpy.array_split`."""
        return self._lane.call(timeout, collectives.reduce_scatter, x, op)

    def all_to_all(self, xs: Sequence[Any], *, timeout: float | None = None) -> list[Any]:
        """Sends `xs[rank]` to each rank, and returns what each sent. Axis 0 may differ."""
        return self._lane.call(timeout, collectives.all_to_all, xs)

    def send(self, x: Any, dst: int, *, timeout: float | None = None) -> None:
        """Returns when `x` may be reused. For a large array that is once `dst` is in `recv`."""
        self._pair(dst, sending=True).call(timeout, collectives.message, x)

    def recv(self, x: T, src: int, *, timeout: float | None = None) -> T:
        """Fills `x` with the next array that `src` sent, which must have its shape and dtype."""
        result: T = self._pair(src, sending=False).call(timeout, collectives.message, x)
        return result

    def split(
        self, color: int | None, *, key: int = 0, timeout: float | None = None
    ) -> Self | None:
        """Returns the subgroup of the members with this `color`, ordered by `key`, then by rank."""
        return self._part(self._lane.call(timeout, control_calls.split, color, key))

    def rejoin(self) -> Self:
        """Returns a new `Group`, of the next generation. This one stays dead."""
        return self._joined(self._session, self._ask_to_rejoin())

    def close(self) -> None:
        """Leaves the group. The others fail only if they make a call that needs this member."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close(error)

    @classmethod
    def _joined(cls, session: Session, joining: Future[Membership]) -> Self:
        try:
            return cls._whole(session, joining.result())
        except BaseException:
            session.close()
            raise


def join(address: str | None = None, **settings: Unpack[Options]) -> Group:
    """Joins a group at the coordinator at `address`, and returns once a generation has formed.

    Each setting also reads from GANGLINE_<NAME>. With none at all, this is a group of one.
    """
    return join_next(open_session(resolve(address, settings)))


def join_next(session: Session) -> Group:
    """Waits for a place in the session's next generation. A failure closes the session."""
    return Group._joined(session, session.join())


def finish_job(group: Group, name: str) -> None:
    """Waits in a last barrier, which tells the coordinator that the job's work is done."""
    group._lane.call(None, control_calls.barrier, name, True)
