from functools import cache

import pytest

import gangline
from tests.support.gpus import LateGpu, RealGpu


@cache
def _why_no_gpu():
    try:
        gangline.cuda.require()
    except gangline.GanglineError as error:
        return str(error)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _why_no_gpu():
        pytest.skip(_why_no_gpu())


@pytest.fixture(params=[LateGpu, pytest.param(RealGpu, marks=pytest.mark.gpu)])
def make_gpu(request):
    """Members call this to get a GPU."""
    return request.param
