"""Reads LightGBM's parameters, each of which has several names, and adapts them to a group."""

import logging
from collections.abc import Mapping
from typing import Any

from lightgbm.basic import _ConfigAliases

_log = logging.getLogger("gangline.lightgbm")

_NETWORK_PARAMS = (
    "machines",
    "machine_list_filename",
    "num_machines",
    "tree_learner",
    "pre_partition",
)
_QUANTIZED = "use_quantized_grad is turned off: distributed LightGBM can build wrong trees with it"
_VOTING = (
    "tree_learner='voting' can give a useless model unless the rows are shuffled among the "
    "members; 'data' takes them in any order"
)


def param(params: Mapping[str, Any], name: str, default: object = None) -> Any:
    found = (params.get(alias) for alias in _ConfigAliases.get_sorted(name))
    return next((value for value in found if value is not None), default)


def is_set(params: Mapping[str, Any], name: str, default: bool = False) -> bool:
    return str(param(params, name, default)).lower() in ("true", "+")


def without(params: Mapping[str, Any], *names: str) -> dict[str, Any]:
    aliases = _ConfigAliases.get(*names)
    return {name: value for name, value in params.items() if name not in aliases}


def distributed(params: Mapping[str, Any], rank: int, size: int) -> dict[str, Any]:
    """Returns `params` with the settings for distributed training, and refuses any that conflict.

    Without `num_machines` and a parallel learner, each member would silently train alone.
    """
    if param(params, "machines") or param(params, "machine_list_filename"):
        raise ValueError("params lists machines, but the group takes their place; leave them out")
    if int(machines := param(params, "num_machines", size)) != size:
        raise ValueError(f"num_machines is {machines}, but the group has {size}; leave it out")
    learner = str(param(params, "tree_learner", "data")).lower()
    if size > 1 and learner.removesuffix("_parallel") not in ("data", "voting"):
        raise ValueError(f"tree_learner must be 'data' or 'voting' in a group, not {learner!r}")
    if size > 1 and param(params, "interaction_constraints"):
        raise ValueError("distributed LightGBM crashes with interaction_constraints; leave it out")
    if size > 1 and rank == 0 and learner.startswith("voting"):
        _log.warning(_VOTING)
    if size > 1 and is_set(params, "use_quantized_grad"):
        # It only makes training faster, so the job can do without it and need not be refused.
        params = without(params, "use_quantized_grad") | {"use_quantized_grad": False}
        if rank == 0:
            _log.warning(_QUANTIZED)
    partitioned = param(params, "pre_partition", True)
    params = without(params, *_NETWORK_PARAMS)
    return params | {"num_machines": size, "tree_learner": learner, "pre_partition": partitioned}
