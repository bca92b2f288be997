"""A selection from PyTorch's own tests. `python -m tests.torch.suite` runs them all."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SELECTION = [
    "test_DistributedDataParallelCPU",
    "test_accumulate_gradients_no_sync_allreduce_with_then_hook",
    "test_all_gather_coalesced_simple",
    "test_all_gather_object_subgroup",
    "test_all_reduce_coalesced_max",
    "test_all_reduce_sum_async",
    "test_all_to_all_single_unequal_split",
    "test_batch_isend_irecv_gloo_tags",
    "test_broadcast",
    "test_gather",
    "test_reduce_group_product",
    "test_scatter_complex",
    "test_send_recv_any_source",
    "test_sparse_all_reduce_sum",
]
BROKEN = """
import sys
from gangline.torch import _collectives
from tests.torch import suite

_collectives._OPS["SUM"] = "max"
sys.exit(suite.main())
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.mark.timeout(180)
def test_a_selection_passes():
    done = python("-m", "tests.torch.suite", *SELECTION)
    assert done.stdout.endswith(f"\n{len(SELECTION)} passed\n"), done.stdout


def test_a_backend_that_sums_wrongly_fails():
    done = python("-c", BROKEN, "test_all_reduce_coalesced_sum", "test_reduce_max")
    assert done.returncode == 1
    assert "FAILED test_all_reduce_coalesced_sum" in done.stdout and "not close" in done.stdout
    assert "passed test_reduce_max" in done.stdout
