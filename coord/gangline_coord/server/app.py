"""Listens on a port, and routes what arrives there."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from ..protocol.access import check_token, is_loopback
from ..protocol.messages import CONTROL_PATH, DEFAULT_PORT, PULSE_PATH
from ..protocol.status import STATUS_PATH
from . import sockets, views
from .door import Door
from .hub import Hub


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
    check_token(token)
    if not (token or insecure or is_loopback(host)):
        raise ValueError(
            f"listening on {host or 'every address'} lets other machines in, so it needs a token. "
            "Set GANGLINE_TOKEN or --token-file, or pass --insecure on a network that you trust"
        )
    hub = Hub(public=not is_loopback(host))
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
        try:
            if request.path != "/healthz":
                door.check_token(request)
        except web.HTTPUnauthorized as refusal:
            if request.path != "/":
                raise
            response = await views.page(request)  # which asks for the token
            response.set_status(refusal.status)
            response.headers["WWW-Authenticate"] = refusal.headers["WWW-Authenticate"]
            return response
        door.renew(request)
        if request.path == CONTROL_PATH:
            door.check_room()
        return await handler(request)

    app = web.Application(middlewares=[guard])
    app.router.add_get(CONTROL_PATH, partial(sockets.control, hub, door))
    app.router.add_get(PULSE_PATH, partial(sockets.pulse, hub, door))
    app.router.add_get(STATUS_PATH, partial(views.status, hub))
    app.router.add_get("/metrics", partial(views.metrics, hub))
    app.router.add_get("/healthz", views.healthz)
    app.router.add_get("/", views.page)
    return app
