"""The blocking API.

Each method is one thin frame over the engine, which checks the arguments and makes the call.
"""

# The engine's `run` returns whatever the kind of call gives, and a cast would cost each call time.
# mypy: warn-return-any=False

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

from numpy.typing import DTypeLike, NDArray

from gangline._control.errors import GroupAborted
from gangline._control.membership import Membership
from gangline._control.session import Session, open_session
from gangline._control.settings import Options, resolve
from gangline._native import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    CONTROL,
    EMPTY,
    GATHER,
    RECV,
    RECV_ANY,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND,
    SENDRECV,
    SYNC,
)
from gangline._ops import control_calls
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
        """Waits for every member, through the coordinator. If it returns on one, it does on all."""
        self._run(CONTROL, partial(control_calls.barrier, self._communicator, name), None, timeout)

    def exchange(self, value: object, *, timeout: float | None = None) -> list[Any]:
        """Returns every member's `value`, in rank order."""
        return self._run(
            CONTROL, partial(control_calls.exchange, self._communicator, value), None, timeout
        )

    def all_reduce(
        self,
        x: T,
        op: str = "sum",
        *,
        out: Any = None,
        compress: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """Combines `x` across members, in place or else into `out`, and returns the result.

        `x` is an array or a number, or dicts, lists and tuples of those. Numbers and JAX arrays
        cannot be changed, so they come back as new values.
        """
        return self._run(ALL_REDUCE, x, out, timeout, op, 0, compress)

    def reduce(
        self, x: T, op: str = "sum", root: int = 0, *, out: Any = None, timeout: float | None = None
    ) -> T | None:
        """Like `all_reduce`, but only `root` gets the result. The others get None, and keep `x`."""
        return self._run(REDUCE, x, out, timeout, op, root)

    def broadcast(self, x: T, root: int = 0, *, timeout: float | None = None) -> T:
        """Overwrites `x` with the root's, and returns it. It takes what `all_reduce` takes."""
        return self._run(BROADCAST, x, None, timeout, "sum", root)

    def all_gather(self, x: Any, *, out: Any = None, timeout: float | None = None) -> Any:
        """Returns every member's array, joined along axis 0, on which they may differ."""
        return self._run(ALL_GATHER, x, out, timeout)

    def gather(
        self, x: Any, root: int = 0, *, out: Any = None, timeout: float | None = None
    ) -> Any:
        """Like `all_gather`, but only `root` gets the result. The others get None."""
        return self._run(GATHER, x, out, timeout, "sum", root)

    def scatter(
        self,
        xs: Sequence[Any] | None = None,
        root: int = 0,
        *,
        out: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Returns this member's array from the root's `xs`, which has one for each rank."""
        return self._run(SCATTER, xs, out, timeout, "sum", root)

    def reduce_scatter(
        self, x: Any, op: str = "sum", *, out: Any = None, timeout: float | None = None
    ) -> Any:
        """Returns this member's part of the combined array.

        An array is split along axis 0, as by `numpy.array_split`. A list has a part for each rank.
        """
        return self._run(REDUCE_SCATTER, x, out, timeout, op)

    def all_to_all(
        self, xs: Sequence[Any], *, out: Sequence[Any] | None = None, timeout: float | None = None
    ) -> list[Any]:
        """Sends `xs[rank]` to each rank, and returns what each sent. Axis 0 may differ."""
        return self._run(ALL_TO_ALL, xs, out, timeout)

    def sync(self, *, timeout: float | None = None) -> None:
        """Waits for every member. It is much faster than `barrier`, but it is no commit point."""
        self._run(SYNC, None, None, timeout)

    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike = float, *, timeout: float | None = None
    ) -> NDArray[Any]:
        """Like `numpy.empty`, but the members of this host read the array where it lies.

        All members call it together, with the same shape and dtype, and each gets its own array.
        """
        return self._run(EMPTY, self._allocator(shape, dtype), None, timeout)

    def send(self, x: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> None:
        """Returns when `x` may be reused. For a large array, that is once `dst` is receiving."""
        self._run(SEND, x, None, timeout, tag, dst, None)

    def recv(self, x: T, src: int, *, tag: int = 0, timeout: float | None = None) -> T:
        """Fills `x` with the next array from `src` with this tag. Shape and dtype must match."""
        return self._run(RECV, x, None, timeout, tag, None, src)

    def recv_any(self, x: Any, *, tag: int = 0, timeout: float | None = None) -> int:
        """Like `recv`, but from whichever member sends first. Returns that member's rank."""
        return self._run(RECV_ANY, x, None, timeout, tag, None, None)

    def sendrecv(
        self, x: Any, dst: int, out: T, src: int, *, tag: int = 0, timeout: float | None = None
    ) -> T:
        """Sends `x` while it fills `out`, so it cannot deadlock. Either peer may be this member."""
        return self._run(SENDRECV, x, out, timeout, tag, dst, src)

    def split(
        self, color: int | None, *, key: int = 0, timeout: float | None = None
    ) -> Self | None:
        """Returns the subgroup of the members with this `color`, ordered by `key`, then by rank."""
        return self._subgroup(
            self._run(
                CONTROL, partial(control_calls.split, self._communicator, color, key), None, timeout
            )
        )

    def subgroup(self, ranks: Iterable[int]) -> Self:
        """Returns the subgroup of these ranks, in this order, as MPI_Comm_create_group does.

        Unlike `split`, it is called only by the members that it names, and waits for none of them.
        """
        return self._group_of(self._child(ranks))

    def failure(self, *, timeout: float = 0) -> GroupAborted | None:
        """Returns the error that ended the generation, or None while it lives.

        It waits up to `timeout` seconds for the end. It is no call, so any thread may ask.
        """
        return self._membership.failure(self._seconds_to_wait(timeout))

    def rejoin(self) -> Self:
        """Returns a new `Group`, of the next generation. This one stays dead."""
        return self._joined(self._session, self._ask_to_rejoin())

    def close(self) -> None:
        """Leaves the group. The others fail only if they make a call that needs this member.

        Closing a subgroup frees its links, and leaves its parent as it is.
        """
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


def join_next(session: Session, joining: Future[Membership] | None = None) -> Group:
    """Waits for a place in the session's next generation. A failure closes the session.

    `joining` is the result of `session.join()`, for a caller that has asked already.
    """
    return Group._joined(session, joining or session.join())


def session_of(group: Group) -> Session | None:
    """Returns the session of a whole group, unless that has rejoined since."""
    current = group._owns_session and group._session.membership is group._membership
    return group._session if current else None


def finish_job(group: Group, name: str) -> None:
    """Waits in a last barrier, which tells the coordinator that the job's work is done."""
    group._run(CONTROL, partial(control_calls.barrier, group._communicator, name, True), None, None)
