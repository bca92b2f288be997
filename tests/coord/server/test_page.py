import resource
import shutil

import pytest

from gangline_coord.protocol import messages as m
from tests.coord.browser import chromium
from tests.support.simulated import connect_all, coordinator, form

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(180),
    pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed"),
]

MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture
async def tab(tmp_path):
    async with chromium(tmp_path) as tab:
        yield tab
        assert not tab.errors


async def test_it_follows_a_job_and_keeps_its_text_as_text(address, gang, tab):
    await tab.call("Page.navigate", url=f"http://{address}/")
    await tab.shows("0 groups")
    a, b = await gang(address, group=MARKUP, role=MARKUP, devices={"gpu": ["3"]})
    await b.send(m.Usage({"3": 0.42}))
    await a.arrive(f"barrier({MARKUP})")
    text = await tab.shows("waiting for rank 1")
    assert text.count(MARKUP) == 5 and "42%" in text and "holding others up" in text

    await b.send(m.Report(b.generation_id, "raised", "raised KeyError", f"Traceback {MARKUP}"))
    await tab.shows("raised KeyError")
    await tab.click(".past summary")
    await a.join(MARKUP, 2)
    assert f"Traceback {MARKUP}" in await tab.shows("Not formed: 1 of 2")  # it has stayed open
    assert await tab.value("document.images.length") == 0
    fetched = await tab.value("performance.getEntriesByType('resource').map((e) => e.name)")
    assert set(fetched) == {f"http://{address}/v1/status"}


async def test_it_asks_for_the_token_and_says_when_the_coordinator_has_gone(gang, tab):
    with coordinator(env={"GANGLINE_TOKEN": "secret"}) as (address, _):
        await gang(address, group="private", token="secret")
        await tab.call("Page.navigate", url=f"http://{address}/")
        assert "private" not in await tab.shows("needs its token")
        for token, outcome in [("wrong", "That token is wrong"), ("secret", "private")]:
            await tab.type("#token", token)
            await tab.click("#login button")
            await tab.shows(outcome)
        assert await tab.value("location.href") == f"http://{address}/"
    await tab.shows("does not answer")


async def test_the_latecomer_among_thousands_comes_first(tab):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with coordinator() as (address, _):
        members = await connect_all(address, 2000, liveness=60)
        await form(members, "large")
        for member in members[:1717] + members[1718:]:
            await member.arrive()
        await tab.call("Page.navigate", url=f"http://{address}/")
        await tab.shows("waiting for rank 1717 ")
        ranks = "[...document.querySelectorAll('.member')].map((row) => row.cells[0].innerText)"
        assert await tab.value(ranks) == ["1717", *map(str, range(49))]
        await tab.type("#filter", "node-249")
        assert await tab.value(ranks) == [str(rank) for rank in range(1992, 2000)]
        for member in members:
            member.close()
