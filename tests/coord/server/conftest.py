import aiohttp
import pytest

import gangline_coord
from tests.support.simulated import SimulatedMember, form


@pytest.fixture
async def address(caplog):
    async with gangline_coord.serve(port=0) as address:
        yield address
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
async def gang():
    """Makes live groups, and closes their members afterwards."""
    made = []

    async def make(address, size=2, group="g", **settings):
        members = [await SimulatedMember.connect(address, pid, **settings) for pid in range(size)]
        made.extend(members)
        await form(members, group)
        return members

    yield make
    for member in made:
        member.close()
