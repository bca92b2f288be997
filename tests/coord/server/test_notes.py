"""The notes that a driver and its tasks pass through the coordinator."""

import asyncio

import pytest

import gangline_coord
from gangline.launch._coordinator.topic import Topic
from gangline_coord.protocol.notes import NOTES_PATH
from gangline_coord.server import topics


async def test_each_reader_gets_each_note_of_its_topic_once_and_in_order(address):
    def talk():
        writer, early, late, other = (Topic(address, None, name, list[str]) for name in "aaab")
        writer.post(["é\n"])
        assert early.read() == [["é\n"]]
        other.post(["elsewhere"])
        writer.post([])
        assert (early.read(), early.read(), late.read()) == ([[]], [], [["é\n"], []])

    await asyncio.to_thread(talk)


async def test_a_reader_is_told_when_the_coordinator_has_restarted():
    async with gangline_coord.serve(port=0) as address:
        topic = Topic(address, None, "a", int)
        await asyncio.to_thread(topic.read)
    async with gangline_coord.serve(port=int(address.rpartition(":")[2])):
        with pytest.raises(OSError, match="has restarted"):
            await asyncio.to_thread(topic.read)


async def test_notes_need_the_token():
    async with gangline_coord.serve(port=0, token="secret") as address:
        with pytest.raises(OSError, match="GANGLINE_TOKEN"):
            await asyncio.to_thread(Topic(address, "wrong", "a", int).post, 1)
        assert await asyncio.to_thread(Topic(address, "secret", "a", int).read) == []


@pytest.mark.parametrize(
    ("method", "query", "body"),
    [("POST", "topic=a", b"7"), ("POST", "", b'"x"'), ("GET", "topic=a&after=-1", None)],
)
async def test_a_malformed_request_is_refused(address, http, method, query, body):
    response = await http.request(method, f"http://{address}{NOTES_PATH}?{query}", data=body)
    assert response.status == 400


def test_a_full_topic_loses_its_oldest_notes_and_then_unused_topics_go(monkeypatch):
    monkeypatch.setattr(topics, "MAX_TOPIC", 2500)
    monkeypatch.setattr(topics, "MAX_TOTAL", 4000)
    store = topics.Topics()
    for name, letter in ["aw", "bx", "by", "bz"]:
        store.append(name, letter * 1000)
    assert store.read("b", 0) == ["y" * 1000, "z" * 1000]
    assert store.read("a", 0) == ["w" * 1000]
    store.append("c", "v" * 1000)
    assert [len(store.read(name, 0)) for name in "abc"] == [1, 0, 1]
