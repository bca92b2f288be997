import cloudpickle
import pytest

from tests.support.gang import Gang, coordinator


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
