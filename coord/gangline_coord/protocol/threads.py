"""Runs a call that may never return, such as one on a file server that is down."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_daemon_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    """Starts the call. Unlike an executor's thread, this one does not hold up the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="gangline-blocking", daemon=True).start()
    return future


async def call_in_thread(function: Callable[..., T], *args: Any) -> T:
    """Awaits the result of `in_daemon_thread`. Cancelling abandons the thread."""
    import asyncio  # here, because the launcher imports this module and needs no asyncio

    return await asyncio.wrap_future(in_daemon_thread(function, *args))
