import compileall
import os
import signal
from functools import cache

import cloudpickle
import pytest

import gangline
import gangline_coord
from tests.support.gang import Gang, coordinator


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and every descendant inherits that, so a
    # test's Ctrl-C would never arrive. A handler is not inherited: children get the default back.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    # The tests start hundreds of interpreters. Under PYTHONDONTWRITEBYTECODE, as in many images,
    # each would compile a checkout's sources again, which adds a fifth to the cost of a launch.
    for package in (gangline, gangline_coord):
        compileall.compile_dir(os.path.dirname(package.__file__), quiet=2)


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
