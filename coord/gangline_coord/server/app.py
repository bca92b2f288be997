"""Listens on a port, and routes what arrives there."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ..core.status import describe
from ..protocol.messages import CONTROL_PATH, DEFAULT_PORT, PULSE_PATH
from ..protocol.status import STATUS_PATH, Status
from . import sockets
from .door import Door, is_loopback
from .hub import Hub

_OPEN_PATHS = ("/healthz",)


@asynccontextmanager
async def serve(
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    *,
    token: str | None = None,
    insecure: bool = False,
) -> AsyncIterator[str]:
    """Runs a coordinator on the current event loop, and yields its address as `HOST:PORT`.

    Port 0 picks a free port. Listening beyond loopback needs a `token`, or `insecure=True`.
    """
    if token and not (token.isascii() and token.isprintable() and token == token.strip()):
        raise ValueError("the token must be printable ASCII on one line, with no space at its ends")
    if not (token or insecure or is_loopback(host)):
        raise ValueError(
            f"listening on {host or 'every address'} lets other machines in, so it needs a token. "
            "Set GANGLINE_TOKEN or --token-file, or pass --insecure on a network that you trust"
        )
    hub = Hub()
    door = Door(hub.clock, token, is_loopback(host))
    runner = web.AppRunner(_application(hub, door), shutdown_timeout=1)
    await runner.setup()
    assert runner.server is not None
    chores = [asyncio.create_task(chore) for chore in (hub.keep_time(), door.sweep())]
    try:
        loop = asyncio.get_running_loop()
        bind = "127.0.0.1" if host == "localhost" else host  # one socket, so one port
        listener = await loop.create_server(door.handlers(runner.server), bind, port, backlog=65535)
        try:
            bound_host, bound_port = listener.sockets[0].getsockname()[:2]
            yield (
                f"[{bound_host}]:{bound_port}"
                if ":" in bound_host
                else f"{bound_host}:{bound_port}"
            )
        finally:
            listener.close()
    finally:
        for chore in chores:
            chore.cancel()
        hub.stop()
        door.close_all()
        await runner.cleanup()


def _application(hub: Hub, door: Door) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        door.check_origin(request)
        if request.path not in _OPEN_PATHS:
            door.check_token(request)
        if request.path == CONTROL_PATH:
            door.check_room()
        return await handler(request)

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def status(request: web.Request) -> web.Response:
        name = request.query.get("group")
        groups = [group for group in hub.core.groups.values() if name in (None, group.name)]
        now = hub.clock.now()
        body = msgspec.json.encode(Status([describe(group, now) for group in groups]))
        return web.Response(body=body, content_type="application/json")

    app = web.Application(middlewares=[guard])
    app.router.add_get(CONTROL_PATH, partial(sockets.control, hub, door))
    app.router.add_get(PULSE_PATH, partial(sockets.pulse, hub, door))
    app.router.add_get(STATUS_PATH, status)
    app.router.add_get("/healthz", healthz)
    return app
