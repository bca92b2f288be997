"""The asyncio API: the methods of `gangline.Group`, awaitable and cancellable.

A call that is cancelled aborts the generation, since the other members would wait for it in vain.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

from gangline._control.membership import Membership
from gangline._control.session import Session, open_session
from gangline._control.settings import Options, resolve
from gangline._ops import collectives, control_calls
from gangline._ops.group_base import GroupBase, TaskInfo

__all__ = ["Group", "join"]

_T = TypeVar("_T")


class Group(GroupBase):
    """See `gangline.Group`. Calls run in the order in which they were started."""

    async def task_infos(self) -> list[TaskInfo]:
        return await _in_thread(self._task_infos)

    async def barrier(self, name: str | None = None, *, timeout: float | None = None) -> None:
        await self._outcome(self._lane.submit(timeout, control_calls.barrier, name))

    async def exchange(self, value: object, *, timeout: float | None = None) -> list[Any]:
        return await self._outcome(self._lane.submit(timeout, control_calls.exchange, value))

    async def all_reduce(
        self,
        x: _T,
        op: str = "sum",
        *,
        out: Any = None,
        compress: str | None = None,
        timeout: float | None = None,
    ) -> _T:
        started = self.all_reduce_async(x, op, out=out, compress=compress, timeout=timeout)
        return await self._outcome(started)

    async def broadcast(self, x: _T, root: int = 0, *, timeout: float | None = None) -> _T:
        await self._outcome(self._lane.submit(timeout, collectives.broadcast, x, root))
        return x

    async def all_gather(self, x: Any, *, timeout: float | None = None) -> Any:
        return await self._outcome(self._lane.submit(timeout, collectives.all_gather, x))

    async def reduce_scatter(self, x: Any, op: str = "sum", *, timeout: float | None = None) -> Any:
        return await self._outcome(self._lane.submit(timeout, collectives.reduce_scatter, x, op))

    async def all_to_all(self, xs: Sequence[Any], *, timeout: float | None = None) -> list[Any]:
        return await self._outcome(self._lane.submit(timeout, collectives.all_to_all, xs))

    async def send(self, x: Any, dst: int, *, timeout: float | None = None) -> None:
        await self._outcome(self._pair(dst, sending=True).submit(timeout, collectives.message, x))

    async def recv(self, x: _T, src: int, *, timeout: float | None = None) -> _T:
        await self._outcome(self._pair(src, sending=False).submit(timeout, collectives.message, x))
        return x

    async def split(
        self, color: int | None, *, key: int = 0, timeout: float | None = None
    ) -> Self | None:
        found = await self._outcome(self._lane.submit(timeout, control_calls.split, color, key))
        return self._part(found)

    async def rejoin(self) -> Self:
        return await self._joined(self._session, self._ask_to_rejoin())

    async def close(self) -> None:
        await _in_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await _in_thread(self._close, error)

    async def _outcome(self, call: Future[_T]) -> _T:
        return await _see_out(call, stop=lambda: self.abort("a call was cancelled"))

    @classmethod
    async def _joined(cls, session: Session, joining: Future[Membership]) -> Self:
        try:
            return cls._whole(session, await asyncio.wrap_future(joining))
        except BaseException:
            await _in_thread(session.close)
            raise


async def _in_thread(function: Callable[..., _T], *args: Any) -> _T:
    """Unlike `asyncio.to_thread`, this never queues behind other work, and leaves no thread."""
    with ThreadPoolExecutor(1, "gangline-wait") as thread:
        return await _see_out(thread.submit(function, *args))


async def _see_out(call: Future[_T], stop: Callable[[], None] = lambda: None) -> _T:
    """Awaits `call`. If cancelled, stops it and waits until it has let go of its buffers."""
    waiting = asyncio.wrap_future(call)
    try:
        await asyncio.wait([waiting])
    except asyncio.CancelledError:
        stop()
        while not waiting.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([waiting])
        waiting.exception()  # the cancellation is raised in its place
        raise
    return waiting.result()


class _Joining(Coroutine[Any, Any, Group]):
    """A coroutine that also serves in `async with`."""

    def __init__(self, joining: Coroutine[Any, Any, Group]) -> None:
        self._joining = joining

    def send(self, value: Any) -> Any:
        return self._joining.send(value)

    def throw(self, *error: Any) -> Any:
        return self._joining.throw(*error)

    def close(self) -> None:
        self._joining.close()

    def __await__(self) -> Generator[Any, None, Group]:
        return self._joining.__await__()

    async def __aenter__(self) -> Group:
        self._group = await self._joining
        return self._group

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._group.__aexit__(kind, error, trace)


def join(address: str | None = None, **settings: Unpack[Options]) -> _Joining:
    """Like `gangline.join`. Await it, or use it in `async with`."""
    resolved = resolve(address, settings)

    async def joining() -> Group:
        session = open_session(resolved)
        return await Group._joined(session, session.join())

    return _Joining(joining())
