import pytest

from tests.elastic.puppets import Job


@pytest.fixture
def job(gang):
    return Job(gang)
