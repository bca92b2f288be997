"""`serve`: listens on a port, and routes each request through the guard to its handler."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from ..protocol.access import check_token, format_address, is_loopback
from ..protocol.messages import CONTROL_PATH, DEFAULT_PORT, HEARTBEAT_PATH
from ..protocol.notes import NOTES_PATH
from ..protocol.stacks import STACKS_PATH
from ..protocol.status import FAILURE_PATH, SLOWDOWNS_PATH, STATUS_PATH
from ..protocol.tls import server_context
from ..protocol.trace import TRACE_PATH
from . import sockets, views
from .driver import Driver
from .guard import ConnectionGuard
from .topics import Topics


@asynccontextmanager
async def serve(
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    *,
    token: str | None = None,
    insecure: bool = False,
    tls_cert: str | Path | None = None,
    tls_key: str | Path | None = None,
) -> AsyncIterator[str]:
    """Runs a coordinator on the current event loop, and yields its address as `HOST:PORT`.

    Port 0 picks a free port. Listening beyond loopback needs a `token`, or `insecure=True`.
    With `tls_cert` and `tls_key`, which are PEM files, the address is `https://HOST:PORT`.
    """
    check_token(token)
    if not (token or insecure or is_loopback(host)):
        raise ValueError(
            f"listening on {host or 'every address'} lets other machines in, so it needs a token. "
            "Set GANGLINE_TOKEN or --token-file, or pass --insecure on a network that you trust"
        )
    if tls_cert == "":  # as from a shell variable that is not set
        raise ValueError("--tls-cert is empty; give the file of a certificate")
    if tls_key and not tls_cert:
        raise ValueError("a TLS key needs its certificate; give --tls-cert too")
    context = server_context(tls_cert, tls_key) if tls_cert else None
    # "localhost" may resolve to two addresses, and port 0 would give each a different port.
    where = {"host": "127.0.0.1" if host == "localhost" else host, "port": port, "ssl": context}
    async with listen(Driver(public=not is_loopback(host)), token, where) as listener:
        address = format_address(*listener.sockets[0].getsockname()[:2])
        yield f"https://{address}" if context else address


@asynccontextmanager
async def listen(
    driver: Driver, token: str | None, where: dict[str, Any]
) -> AsyncIterator[asyncio.Server]:
    """Serves `driver`. `where` has the arguments of `create_server` that say where and how."""
    guard = ConnectionGuard(driver.clock, token, not driver.public)
    runner = web.AppRunner(_application(driver, guard), shutdown_timeout=1)
    await runner.setup()
    assert runner.server is not None
    background = [
        *map(asyncio.create_task, (driver.run_clock(), driver.keep_alive(), guard.sweep()))
    ]
    try:
        loop = asyncio.get_running_loop()
        listener = await loop.create_server(guard.handlers(runner.server), backlog=65535, **where)
        try:
            yield listener
        finally:
            listener.close()
    finally:
        for task in background:
            task.cancel()
        driver.stop()
        guard.close_all()
        await runner.cleanup()


def _application(driver: Driver, guard: ConnectionGuard) -> web.Application:
    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        guard.check_origin(request)
        try:
            if request.path != "/healthz":
                guard.check_token(request)
        except web.HTTPUnauthorized as refusal:
            if request.path != "/":
                raise
            response = await views.page(request)  # the page has no data, and asks for the token
            response.set_status(refusal.status)
            response.headers["WWW-Authenticate"] = refusal.headers["WWW-Authenticate"]
            return response
        guard.renew(request)
        if request.path == CONTROL_PATH:
            guard.check_room()
        return await handler(request)

    app = web.Application(middlewares=[check_access])
    app.router.add_get(CONTROL_PATH, partial(sockets.control, driver, guard))
    app.router.add_get(HEARTBEAT_PATH, partial(sockets.heartbeat, driver, guard))
    app.router.add_get(STATUS_PATH, partial(views.status, driver))
    app.router.add_get(STACKS_PATH, partial(views.stacks, driver))
    app.router.add_get(SLOWDOWNS_PATH, partial(views.slowdowns, driver))
    app.router.add_get(TRACE_PATH, partial(views.trace, driver))
    app.router.add_post(FAILURE_PATH, partial(views.failure, driver))
    topics = Topics()
    app.router.add_get(NOTES_PATH, partial(views.read_notes, driver, topics))
    app.router.add_post(NOTES_PATH, partial(views.post_note, topics))
    app.router.add_get("/metrics", partial(views.metrics, driver))
    app.router.add_get("/healthz", views.healthz)
    app.router.add_get("/", views.page)
    return app
