"""Decides who may connect, by token and web origin, and closes connections that never join."""

import asyncio
import hmac
import re
import resource
from collections.abc import Callable
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..protocol import limits
from ..protocol.access import is_loopback
from .driver import Clock

IDLE_TIMEOUT = (
    45.0  # seconds that a connection may stay open after its last request, unless it joins
)
_RESERVED_DESCRIPTORS = 64


class ConnectionGuard:
    """Checks each request, and limits the number and the age of connections that are no member's.

    Without those limits, clients that connect and send nothing could use up the descriptors.
    """

    def __init__(self, clock: Clock, token: str | None, loopback: bool) -> None:
        self._clock = clock
        self._expected = _bytes(f"Bearer {token}") if token else None
        self._loopback = loopback
        self._unjoined: dict[asyncio.Transport, float] = {}  # last request, oldest first
        self._transports: set[asyncio.Transport] = set()

    def check_origin(self, request: web.BaseRequest) -> None:
        """Refuses pages of other sites, because a browser lets a page open a WebSocket anywhere."""
        origin = request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != request.host:
            raise web.HTTPForbidden(text="Requests from another web origin are refused.")
        # A site can also make its own name resolve to 127.0.0.1 (DNS rebinding), and so pass the
        # check above. That works only through a browser, so other clients may use any name.
        browser = origin is not None or request.headers.get("User-Agent", "").startswith("Mozilla")
        name = re.sub(r":\d+$", "", request.host).strip("[]")
        if browser and self._loopback and not self._expected and not is_loopback(name):
            raise web.HTTPForbidden(text="Open this coordinator as localhost, or give it a token.")

    def check_token(self, request: web.BaseRequest) -> None:
        offered = request.headers.get("Authorization", "")
        if self._expected and not hmac.compare_digest(_bytes(offered), self._expected):
            problem = "The token is wrong" if offered else "This coordinator needs a token"
            raise web.HTTPUnauthorized(
                text=f"{problem}: set GANGLINE_TOKEN to the one that it was started with.",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def check_room(self) -> None:
        """Refuses a new member with an explanation, shortly before the descriptors run out."""
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._transports) + _RESERVED_DESCRIPTORS > descriptors:
            raise web.HTTPServiceUnavailable(
                text=f"The coordinator may open only {descriptors} files, and needs two for each "
                "member. Raise its limit, as with `ulimit -n`."
            )

    def renew(self, request: web.BaseRequest) -> None:
        """Restarts the idle timeout of a connection that has made an authorized request."""
        if request.transport in self._unjoined:
            del self._unjoined[request.transport]
            self._unjoined[request.transport] = self._clock.now()

    def mark_joined(self, request: web.BaseRequest) -> None:
        """Lifts the time limit from a connection that now belongs to a member."""
        if request.transport:
            self._unjoined.pop(request.transport, None)

    async def sweep(self) -> None:
        """Closes connections that have been idle for too long. Runs until it is cancelled."""
        while True:
            await asyncio.sleep(1)
            cutoff = self._clock.now() - IDLE_TIMEOUT
            while self._unjoined and next(iter(self._unjoined.values())) < cutoff:
                self._close_oldest()

    def close_all(self) -> None:
        for transport in list(self._transports):
            transport.abort()

    def _close_oldest(self) -> None:
        transport = next(iter(self._unjoined))
        del self._unjoined[transport]
        transport.abort()

    def handlers(self, server: web.Server) -> Callable[[], web.RequestHandler]:
        """Returns a protocol factory for the listener, which reports each connection to us."""
        guard = self

        class Handler(web.RequestHandler):
            __slots__ = ("_tracked",)

            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(transport)
                self._tracked = transport = cast(asyncio.Transport, transport)
                guard._transports.add(transport)
                guard._unjoined[transport] = guard._clock.now()
                if len(guard._unjoined) > limits.MAX_UNJOINED:
                    guard._close_oldest()

            def log_exception(self, *args: object, **kwargs: object) -> None:
                # aiohttp's error for a request that it cannot parse quotes the request, which may
                # hold the token. A client that hangs up during its upgrade needs no log either.
                if not isinstance(kwargs.get("exc_info"), HttpProcessingError | ConnectionError):
                    super().log_exception(*args, **kwargs)

            def connection_lost(self, exc: BaseException | None) -> None:
                guard._transports.discard(self._tracked)
                guard._unjoined.pop(self._tracked, None)
                super().connection_lost(exc)

        loop = asyncio.get_running_loop()
        return lambda: Handler(server, loop=loop, access_log=None)  # type: ignore[arg-type]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
