"""The plain HTTP routes: the status, its page, the metrics and the health check."""

import secrets
from importlib.resources import files

import msgspec
from aiohttp import web

from ..core.status import describe_all
from ..protocol.status import Status
from .driver import Driver


async def healthz(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def status(driver: Driver, request: web.Request) -> web.Response:
    name = request.query.get("group")
    groups = (group for group in driver.machine.groups.values() if name in (None, group.name))
    body = msgspec.json.encode(Status(describe_all(groups, driver.clock.now())))
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return web.Response(body=body, content_type="application/json", headers=headers)


async def metrics(driver: Driver, request: web.Request) -> web.Response:
    # prometheus_client is slow to load, and most coordinators are never asked for metrics.
    from .metrics import CONTENT_TYPE, render

    body = render(describe_all(driver.machine.groups.values(), driver.clock.now()), driver.events)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})


async def page(request: web.Request) -> web.Response:
    """The status page. It holds no data, and fetches the status with the token that it is given."""
    here = files(__package__)
    nonce = secrets.token_hex(16)
    html = (here / "page.html").read_text("utf-8").replace("NONCE", nonce)
    html = html.replace("SCRIPT", (here / "page.js").read_text("utf-8"))
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
    headers = {"Content-Security-Policy": policy}
    return web.Response(text=html, content_type="text/html", headers=headers)
