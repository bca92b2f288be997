"""Who may connect: the token, the web origin, and limits on connections that never join."""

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
from .hub import Clock

STAY = 45.0  # seconds that a connection may stay open after its last request, unless it joins
_RESERVED_DESCRIPTORS = 64


class Door:
    def __init__(self, clock: Clock, token: str | None, loopback: bool) -> None:
        self._clock = clock
        self._expected = _bytes(f"Bearer {token}") if token else None
        self._loopback = loopback
        self._outside: dict[asyncio.Transport, float] = {}  # since when, oldest first
        self._transports: set[asyncio.Transport] = set()

    def check_origin(self, request: web.BaseRequest) -> None:
        """Keeps out the pages of other sites, which a browser lets open a WebSocket to anywhere."""
        origin = request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != request.host:
            raise web.HTTPForbidden(text="Requests from another web origin are refused.")
        # A site can also point its own name at 127.0.0.1. Only browsers are open to that trick.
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
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._transports) + _RESERVED_DESCRIPTORS > descriptors:
            raise web.HTTPServiceUnavailable(
                text=f"The coordinator may open only {descriptors} files, and needs two for each "
                "member. Raise its limit, as with `ulimit -n`."
            )

    def renew(self, request: web.BaseRequest) -> None:
        if request.transport in self._outside:
            del self._outside[request.transport]
            self._outside[request.transport] = self._clock.now()

    def let_in(self, request: web.BaseRequest) -> None:
        """Lifts the time limit from a connection that now belongs to a member."""
        if request.transport:
            self._outside.pop(request.transport, None)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(1)
            cutoff = self._clock.now() - STAY
            while self._outside and next(iter(self._outside.values())) < cutoff:
                self._turn_away_oldest()

    def close_all(self) -> None:
        for transport in list(self._transports):
            transport.abort()

    def _turn_away_oldest(self) -> None:
        transport = next(iter(self._outside))
        del self._outside[transport]
        transport.abort()

    def handlers(self, server: web.Server) -> Callable[[], web.RequestHandler]:
        """A protocol factory whose connections the door keeps track of."""
        door = self

        class Handler(web.RequestHandler):
            __slots__ = ("_tracked",)

            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(transport)
                self._tracked = transport = cast(asyncio.Transport, transport)
                door._transports.add(transport)
                door._outside[transport] = door._clock.now()
                if len(door._outside) > limits.MAX_UNJOINED:
                    door._turn_away_oldest()

            def log_exception(self, *args: object, **kwargs: object) -> None:
                # The error for a request that cannot be parsed quotes it, token and all.
                # A client that hangs up during its upgrade is no error of ours either.
                if not isinstance(kwargs.get("exc_info"), HttpProcessingError | ConnectionError):
                    super().log_exception(*args, **kwargs)

            def connection_lost(self, exc: BaseException | None) -> None:
                door._transports.discard(self._tracked)
                door._outside.pop(self._tracked, None)
                super().connection_lost(exc)

        loop = asyncio.get_running_loop()
        return lambda: Handler(server, loop=loop, access_log=None)  # type: ignore[arg-type]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
