"""The plain HTTP routes: all that people, launchers and probes ask for."""

import asyncio
import secrets
from importlib.resources import files

import msgspec
from aiohttp import web

from ..core.model import Group
from ..core.status import describe_all
from ..core.timeline import TracedGeneration
from ..protocol import limits
from ..protocol.notes import Notes
from ..protocol.stacks import GroupStacks, Stacks
from ..protocol.status import JobFailure, Status
from .driver import Driver
from .topics import Topics
from .trace import render as render_trace

_SCRIPTS = ("dom.js", "charts.js", "cards.js", "page.js")


async def healthz(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def status(driver: Driver, request: web.Request) -> web.Response:
    groups = describe_all(_groups(driver, request), driver.clock.now())
    return _json(msgspec.json.encode(Status(groups, driver.id)))


async def stacks(driver: Driver, request: web.Request) -> web.Response:
    rank = _number(request, "rank", digits=9)
    answers: asyncio.Queue[GroupStacks] = asyncio.Queue()
    names = [group.name for group in _groups(driver, request) if not group.idle]
    for name in names:
        driver.apply(driver.machine.inspect(driver.clock.now(), name, rank, answers.put_nowait))
    groups = sorted([await answers.get() for _ in names], key=lambda group: group.name)
    return _json(msgspec.json.encode(Stacks(groups, driver.id)))


async def slowdowns(driver: Driver, request: web.Request) -> web.Response:
    """A launcher polls this, since the whole status of a large job is costly to make."""
    found = {
        group.name: ours
        for group in driver.machine.groups.values()
        if (ours := [each for each in group.slowdowns if _is_job(request, each.job)])
    }
    return _json(msgspec.json.encode(found))


async def trace(driver: Driver, request: web.Request) -> web.Response:
    """With `last`, a member that has left asks whether the saving of the timeline falls to it."""
    name, timeline = request.query.get("group"), driver.machine.timeline

    def wanted(generation: TracedGeneration) -> bool:
        return name in (None, generation.group) and _is_job(request, generation.job)

    if "last" in request.query:
        groups = _groups(driver, request)
        others = any(not group.idle and _is_job(request, group.job) for group in groups)
        unsaved = [each for each in timeline.generations if wanted(each) and not each.saved]
        # Whoever has started a coordinator that traces all its groups saves the timeline.
        if others or timeline.traces_all or not unsaved:
            return web.Response(status=web.HTTPNoContent.status_code)
        for generation in unsaved:
            generation.saved = True
    return _json(await asyncio.to_thread(render_trace, timeline, wanted))


async def failure(driver: Driver, request: web.Request) -> web.Response:
    try:
        report = msgspec.json.decode(await request.read(), type=JobFailure)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise web.HTTPBadRequest(text=f"The report is malformed: {error!s:.200}") from None
    driver.machine.note_job_failure(driver.clock.now(), report)
    return web.Response(status=web.HTTPNoContent.status_code)


async def post_note(topics: Topics, request: web.Request) -> web.Response:
    try:
        text = msgspec.json.decode(await request.read(), type=str)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise web.HTTPBadRequest(text=f"The note is malformed: {error!s:.200}") from None
    topics.append(_topic(request), text)
    return web.Response(status=web.HTTPNoContent.status_code)


async def read_notes(driver: Driver, topics: Topics, request: web.Request) -> web.Response:
    texts = topics.read(_topic(request), _number(request, "after", digits=18) or 0)
    return _json(msgspec.json.encode(Notes(texts, topics.position, driver.id)))


def _topic(request: web.Request) -> str:
    name = request.query.get("topic", "")
    if not 0 < len(name) <= limits.MAX_NAME:
        raise web.HTTPBadRequest(text=f"`topic` must have 1 to {limits.MAX_NAME} characters.")
    return name


def _number(request: web.Request, name: str, digits: int) -> int | None:
    text = request.query.get(name)
    if text is not None and not (text.isascii() and text.isdecimal() and len(text) <= digits):
        raise web.HTTPBadRequest(text=f"`{name}` must be a whole number.")
    return None if text is None else int(text)


def _groups(driver: Driver, request: web.Request) -> list[Group]:
    name = request.query.get("group")
    return [group for group in driver.machine.groups.values() if name in (None, group.name)]


def _is_job(request: web.Request, job: str | None) -> bool:
    """Whether a request is about a job. A launcher's attempts have the ids ID-0, ID-1 and so on."""
    if launch := request.query.get("attempts_of"):
        return job is not None and job.rpartition("-")[0] == launch
    return request.query.get("job") in (None, job)


def _json(body: bytes) -> web.Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return web.Response(body=body, content_type="application/json", headers=headers)


async def metrics(driver: Driver, request: web.Request) -> web.Response:
    # prometheus_client is slow to load, and most coordinators are never asked for metrics.
    from .metrics import CONTENT_TYPE, render

    groups = describe_all(driver.machine.groups.values(), driver.clock.now())
    body = await asyncio.to_thread(render, groups, driver.events.copy())  # slow for a large job
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})


async def page(request: web.Request) -> web.Response:
    """The status page. It holds no data, and fetches the status with the token that it is given."""
    here = files(__package__) / "page"
    nonce = secrets.token_hex(16)
    html = (here / "page.html").read_text("utf-8").replace("NONCE", nonce)
    html = html.replace("SCRIPT", "".join((here / name).read_text("utf-8") for name in _SCRIPTS))
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
    headers = {"Content-Security-Policy": policy}
    return web.Response(text=html, content_type="text/html", headers=headers)
