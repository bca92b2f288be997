import os

import pytest

from tests.support.warm import preloaded


@pytest.fixture(scope="module")
def warm_members():
    with preloaded("gangline.torch", "torch._dynamo"):
        yield


@pytest.fixture
def ranks(warm_members, gang, tmp_path):
    """Starts `fn(rank)` on `n` processes with a default process group, and returns them.

    With `embedded`, they are told of no coordinator.
    """

    def start(n, fn, *, embedded=False, **options):
        place = (
            {} if embedded else {"GANGLINE_ADDRESS": gang.address, "GANGLINE_GROUP": gang.name()}
        )
        options = {"backend": "gangline", "init_method": f"file://{tmp_path}/store"} | options

        def member(rank):
            import torch

            os.environ.update(place, GLOO_SOCKET_IFNAME="lo")
            torch.set_num_threads(1)
            torch.distributed.init_process_group(rank=rank, world_size=n, **options)
            result = fn(rank)
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
            return result

        return [gang.spawn(member, rank) for rank in range(n)]

    return start


@pytest.fixture
def job(ranks):
    """Like `ranks`, but returns the results."""
    return lambda *args, **options: [member.result() for member in ranks(*args, **options)]
