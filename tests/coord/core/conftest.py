import pytest

from tests.coord.scenario import Scenario


@pytest.fixture
def s():
    return Scenario()
