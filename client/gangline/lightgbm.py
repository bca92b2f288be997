"""LightGBM's own distributed training, carried over a group in place of its sockets.

    booster = gangline.lightgbm.train(group, {"objective": "binary"}, lightgbm.Dataset(x, y))

LightGBM lets a program supply its two collectives, reduce-scatter and all-gather, as C callbacks.
This module implements them with the group. It also checks that the members build the same model,
since LightGBM itself does not notice when their parameters or bins differ.
"""

import ctypes
import hashlib
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_int, c_int32, c_void_p
from typing import Any

import lightgbm
import numpy as np
from lightgbm.basic import _LIB, _ConfigAliases, _safe_call

from gangline import GanglineError, Group

__all__ = ["train"]

# The functions of LGBM_NetworkInitWithFunctions. Sizes and offsets are in bytes.
_Blocks = (POINTER(c_int32), POINTER(c_int32), c_int)  # starts, lengths, count
_Buffer = (c_void_p, c_int32)
_Reducer = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int, c_int32)
_ReduceScatter = ctypes.CFUNCTYPE(None, *_Buffer, c_int, *_Blocks, *_Buffer, POINTER(_Reducer))
_AllGather = ctypes.CFUNCTYPE(None, *_Buffer, *_Blocks, *_Buffer)

# The lines of a saved model that decide its predictions. Other lines may differ between members,
# as internal_value does under the voting learner.
_PREDICTIVE_LINES = re.compile(
    r"^(?:objective|feature_names|feature_infos|split_feature|threshold|leaf_value)=.*", re.M
)

# Datasets that `train` has constructed. Their bins are the same on all members.
_binned_together: "weakref.WeakSet[lightgbm.Dataset]" = weakref.WeakSet()


def train(
    group: Group,
    params: Mapping[str, Any],
    dataset: "lightgbm.Dataset",
    num_boost_round: int = 100,
    *,
    callbacks: Sequence[Callable[..., None]] | None = None,
    **options: Any,
) -> "lightgbm.Booster":
    """Trains one model on all members' rows, and returns it on each.

    `dataset` holds this member's rows. The other arguments are those of `lightgbm.train`. Each
    metric is the mean over the members, so that early stopping stops them together.
    """
    params = _distributed(params, group.size)
    if not isinstance(dataset, lightgbm.Dataset):
        raise TypeError(f"dataset must be a lightgbm.Dataset, not {type(dataset).__name__}")
    if group.size > 1:
        _check_bins(dataset)
    network = _Network(group)

    def work() -> "lightgbm.Booster":
        with network:
            hooks = [_AfterIteration(network), *(callbacks or ())]
            booster = lightgbm.train(params, dataset, num_boost_round, callbacks=hooks, **options)
        _check_same_model(group, booster)
        _binned_together.add(dataset)
        return booster

    # Training runs on a thread of its own. On the main thread, KeyboardInterrupt would be raised
    # inside a callback from C, where ctypes discards it.
    with ThreadPoolExecutor(1, "gangline-lightgbm") as thread:
        training = thread.submit(work)
        try:
            training.exception()
        except BaseException as error:
            group.abort(f"{type(error).__name__} during LightGBM's training")
            raise
    return training.result()


def _distributed(params: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Returns `params` with the settings for distributed training, and refuses any that conflict.

    Without `num_machines` and a parallel learner, each member would silently train alone.
    """
    params = dict(params)

    def take(name: str, default: object = None) -> Any:
        found = [params.pop(alias) for alias in _ConfigAliases.get_sorted(name) if alias in params]
        return next((value for value in found if value is not None), default)

    if take("machines") or take("machine_list_filename"):
        raise ValueError("params lists machines, but the group takes their place; leave them out")
    if int(machines := take("num_machines", size)) != size:
        raise ValueError(f"num_machines is {machines}, but the group has {size}; leave it out")
    learner = str(take("tree_learner", "data")).lower()
    if size > 1 and learner.removesuffix("_parallel") not in ("data", "voting"):
        raise ValueError(f"tree_learner must be 'data' or 'voting' in a group, not {learner!r}")
    partitioned = take("pre_partition", True)
    return params | {"num_machines": size, "tree_learner": learner, "pre_partition": partitioned}


def _check_bins(dataset: "lightgbm.Dataset") -> None:
    binned_alone = dataset._handle is not None and dataset.reference is None
    if binned_alone and dataset not in _binned_together:
        raise ValueError(
            "this Dataset is already constructed, so its bins come from this member's rows alone "
            "and differ from the others'; pass a new Dataset, and let train() construct it"
        )


def _check_same_model(group: Group, booster: "lightgbm.Booster") -> None:
    """Compares the members' models by digest, and raises on all of them if any differs."""
    lines = _PREDICTIVE_LINES.findall(booster.model_to_string(num_iteration=-1))
    lines.append(repr(booster.pandas_categorical))  # what each category's code stands for
    digests = group.exchange(hashlib.sha256("\n".join(lines).encode()).digest())
    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise GanglineError(
            f"LightGBM built another model on rank {others[0]} than on rank 0; all members need "
            "the same params and columns, with the same CategoricalDtype for a pandas category, "
            "and LightGBM cannot distribute linear_tree"
        )


class _Network:
    """Makes the group LightGBM's network on the calling thread, for the length of a `with` block.

    A C callback can neither raise nor tell LightGBM that it failed. So the first error is kept for
    `check` to raise, and from then on every output is filled with 0xFF bytes. LightGBM reads those
    as a length of -1, at which it throws, or as NaN, with which it finds no split. Either way, the
    round ends soon.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._error: BaseException | None = None
        self._callbacks = (_ReduceScatter(self._reduce_scatter), _AllGather(self._all_gather))

    def __enter__(self) -> None:
        size, rank = self.group.size, self.group.rank
        _safe_call(_LIB.LGBM_NetworkInitWithFunctions(size, rank, *self._callbacks))

    def __exit__(self, *exception: object) -> None:
        _safe_call(_LIB.LGBM_NetworkFree())
        self.check()

    def check(self) -> None:
        if self._error:
            raise self._error from None

    def _all_gather(
        self, source: int, length: int, starts: Any, lengths: Any, n: int, target: int, size: int
    ) -> None:
        def fill() -> None:
            gathered = self.group.all_gather(_bytes_at(source, length))
            _check_length(len(gathered), size)
            _bytes_at(target, size)[:] = gathered

        self._attempt(fill, target, size)

    def _reduce_scatter(
        self,
        source: int,
        length: int,
        item_size: int,
        starts: Any,
        lengths: Any,
        n: int,
        target: int,
        size: int,
        reducer: Any,
    ) -> None:
        mine = lengths[self.group.rank]

        def fill() -> None:
            # Only LightGBM's reducer knows the items' type, so the blocks travel as bytes.
            blocks = [_bytes_at(source + starts[rank], lengths[rank]) for rank in range(n)]
            total, *others = received = self.group.all_to_all(blocks)
            for block in received:
                _check_length(len(block), mine)
            for block in others:
                reducer[0](block.ctypes.data, total.ctypes.data, item_size, mine)
            _bytes_at(target, mine)[:] = total

        self._attempt(fill, target, mine)

    def _attempt(self, fill: Callable[[], None], target: int, size: int) -> None:
        """Calls `fill`. If it fails, or an earlier one did, fills the output with 0xFF instead."""
        if self._error is None:
            try:
                return fill()
            except BaseException as error:
                self._error = error
        ctypes.memset(target, 0xFF, size)


class _AfterIteration:
    """A LightGBM callback that raises the network's error, and averages the metrics."""

    def __init__(self, network: _Network) -> None:
        self._network = network
        self.order = -float("inf")  # before the user's callbacks, which might save a spoilt model

    def __call__(self, env: Any) -> None:
        self._network.check()
        group = self._network.group
        if env.iteration == env.begin_iteration:  # find a mismatch now, not after the last round
            _check_same_model(group, env.model)
        if results := env.evaluation_result_list:
            means = group.all_reduce(np.array([result[2] for result in results], float), "mean")
            results[:] = map(_with_value, results, means.tolist())


def _with_value(result: Any, value: float) -> Any:
    fields = (*result[:2], value, *result[3:])
    return fields if type(result) is tuple else type(result)(*fields)  # a tuple in old releases


def _bytes_at(address: int, size: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    if not size:  # the address may be null
        return np.empty(0, np.uint8)
    return np.asarray((ctypes.c_uint8 * size).from_address(address))


def _check_length(got: int, expected: int) -> None:
    if got != expected:
        raise GanglineError(
            f"LightGBM expected {expected} bytes from the other members, and got {got}; "
            "all members need the same params, columns and bins"
        )
