import pytest

from tests.support.gpus import LateGpu, RealGpu


@pytest.fixture(params=[LateGpu, pytest.param(RealGpu, marks=pytest.mark.gpu)])
def make_gpu(request):
    """Members call this to get a GPU."""
    return request.param
