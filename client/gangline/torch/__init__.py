"""Importing this module adds the backend "gangline" to `torch.distributed`.

import gangline.torch
torch.distributed.init_process_group("gangline")
"""

import torch.distributed as _dist

from gangline.torch._process_group import NAME as _NAME
from gangline.torch._process_group import ProcessGroupGangline as _ProcessGroupGangline

__all__: list[str] = []

_dist.Backend.register_backend(
    _NAME, _ProcessGroupGangline, extended_api=True, devices=["cpu", "cuda"]
)
