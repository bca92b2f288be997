from functools import cache

import cloudpickle
import pytest

import gangline
from tests.support.gang import Gang, coordinator


@cache
def _why_no_gpu():
    try:
        gangline.cuda.require()
    except gangline.GanglineError as error:
        return str(error)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _why_no_gpu():
        pytest.skip(_why_no_gpu())


@pytest.fixture(scope="session")
def shared_coordinator():
    with coordinator() as process:
        yield process


@pytest.fixture
def gang(shared_coordinator, request):
    cloudpickle.register_pickle_by_value(request.module)
    members = Gang(shared_coordinator.address)
    yield members
    members.stop()
    cloudpickle.unregister_pickle_by_value(request.module)
