import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

import gangline_coord
from gangline_coord.protocol import messages as m
from tests.support.simulated import SimulatedMember, Socket, barrier

ODD_NAME = 'a "b"\\\n<c> &=é'


@pytest.mark.parametrize("authorization", [None, "Bearer wrong", "Bearer sécret", "secret"])
async def test_the_token_guards_everything_but_healthz(http, authorization):
    headers = {"Authorization": authorization} if authorization else {}
    async with gangline_coord.serve(port=0, token="secret") as address:
        for path in (
            "/",
            "/v1/status?token=secret",
            "/metrics",
            m.CONTROL_PATH,
            m.HEARTBEAT_PATH,
            "/x",
        ):
            response = await http.get(f"http://{address}{path}", headers=headers)
            assert response.status == 401
        assert "GANGLINE_TOKEN" in await response.text()
        assert (await http.get(f"http://{address}/healthz", headers=headers)).status == 200


async def test_the_right_token_lets_members_in(gang):
    async with gangline_coord.serve(port=0, token="secret") as address:
        members = await gang(address, token="secret")
        with pytest.raises(ConnectionRefusedError, match="401"):
            await SimulatedMember.connect(address, token="wrong")
        await barrier(members)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
async def test_listening_beyond_loopback_needs_a_token(host):
    with pytest.raises(ValueError, match="needs a token"):
        async with gangline_coord.serve(host, 0):
            pass


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "rebound.example", "User-Agent": "Mozilla/5.0"},
    ],
)
async def test_another_web_origin_is_refused(address, http, headers):
    with pytest.raises(ConnectionRefusedError, match="403"):
        await Socket.open(address, m.CONTROL_PATH, headers)
    url = f"http://{address}/v1/status"
    assert (await http.get(url, headers=headers)).status == 403
    assert (await http.get(url, headers={"Origin": f"http://{address}"})).status == 200


async def test_the_status_can_be_asked_for_one_group(address, http, gang):
    await gang(address, group="other")
    await gang(address, group=ODD_NAME)
    for query, names in [
        ({}, [ODD_NAME, "other"]),
        ({"group": ODD_NAME}, [ODD_NAME]),
        ({"group": "?"}, []),
    ]:
        status = await (await http.get(f"http://{address}/v1/status", params=query)).json()
        assert [group["name"] for group in status["groups"]] == names


async def test_metrics_count_events_and_keep_names_as_text(address, http, gang):
    await barrier(await gang(address, group=ODD_NAME))
    a, b = await gang(address)
    b.close()
    await a.control.expect(m.Ended)
    text = await (await http.get(f"http://{address}/metrics")).text()
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert values["gangline_members", ODD_NAME, "working"] == 2
    assert values["gangline_epoch", ODD_NAME] == 1
    assert values["gangline_events_total", "died"] == 1
    assert values["process_resident_memory_bytes",] > 0


async def test_an_embedded_server_blames_nobody_and_leaves_nothing_when_it_stops(gang):
    before = asyncio.all_tasks()
    async with gangline_coord.serve(port=0) as address:
        members = await gang(address)
    assert asyncio.all_tasks() == before
    for member in members:
        with pytest.raises(ConnectionResetError):
            await member.control.expect(m.Ended)
    with pytest.raises(ConnectionRefusedError):
        await SimulatedMember.connect(address)
