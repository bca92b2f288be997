"""Importing this module adds the backend "gangline" to `torch.distributed`.

A program then calls `torch.distributed.init_process_group("gangline")`. `_process_group` has the
methods that PyTorch calls, `_collectives` turns them into calls of a Gangline group, `_work` wraps
the results, and `_rendezvous` forms the group.
"""

import torch.distributed as _dist

from gangline.torch._process_group import NAME as _NAME
from gangline.torch._process_group import ProcessGroupGangline as _ProcessGroupGangline

__all__: list[str] = []

_dist.Backend.register_backend(
    _NAME, _ProcessGroupGangline, extended_api=True, devices=["cpu", "cuda"]
)
