import pytest

from tests.support.gpus import FakeGpu, RealGpu


@pytest.fixture(params=[FakeGpu, pytest.param(RealGpu, marks=pytest.mark.gpu)])
def make_gpu(request):
    """Members call this to get a GPU."""
    return request.param
