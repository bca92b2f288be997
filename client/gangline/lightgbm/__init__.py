"""LightGBM's own distributed training, carried over a group in place of its sockets.

    booster = gangline.lightgbm.train(group, {"objective": "binary"}, lightgbm.Dataset(x, y))

LightGBM lets a program supply its two collectives, and `_network.py` implements them with the
group. LightGBM takes each member's rows for a fair sample of all; `_bins.py` and `_labels.py` mend
what goes wrong when they are not. This module checks that the members build the same model, since
LightGBM itself does not notice when their parameters or bins differ.

LightGBM cannot train on no rows. So the members that have rows, the *trainers*, train in a subgroup
and send the model to the others, as `_audience.py` describes.
"""

import contextlib
import hashlib
import logging
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import lightgbm
import numpy as np

from gangline import GanglineError, Group
from gangline.lightgbm._audience import Audience
from gangline.lightgbm._bins import common_bins
from gangline.lightgbm._labels import BeforeFirstRound
from gangline.lightgbm._network import Network
from gangline.lightgbm._params import distributed
from gangline.lightgbm._rows import is_empty

__all__ = ["train"]

_log = logging.getLogger("gangline.lightgbm")

# The lines of a saved model that decide its predictions. Other lines may differ between members,
# as internal_value does under the voting learner.
_PREDICTIVE_LINES = re.compile(
    r"^(?:objective|feature_names|feature_infos|split_feature|threshold|leaf_value)=.*", re.M
)

# Datasets that `train` has constructed. Their bins are the same on all members.
_binned_together: "weakref.WeakSet[lightgbm.Dataset]" = weakref.WeakSet()

_NOT_TRAINING = "rank %d has no rows to train on, so its callbacks and valid_sets are not used"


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

    `dataset` holds this member's rows, in any order. The other arguments are those of
    `lightgbm.train`. Each metric is the mean over the members, so that early stopping stops them
    together. A member with no rows gets the model too, but runs no callback and no validation.
    """
    params = distributed(params, group.rank, group.size)
    if not isinstance(dataset, lightgbm.Dataset):
        raise TypeError(f"dataset must be a lightgbm.Dataset, not {type(dataset).__name__}")
    if group.size > 1:
        _check_bins(dataset)
    given = options.pop("valid_sets", None) or ()
    valid_sets = [given] if isinstance(given, lightgbm.Dataset) else list(given)
    if not all(isinstance(each, lightgbm.Dataset) for each in valid_sets):
        raise TypeError("valid_sets must be a list of lightgbm.Dataset")
    options["valid_sets"] = valid_sets or None

    def fit(trainers: Group, audience: Audience) -> "lightgbm.Booster":
        settings = params | {"num_machines": trainers.size}
        with Network(trainers) as network, common_bins(trainers, dataset, settings):
            hooks = [
                BeforeFirstRound(network),
                _AfterIteration(network, audience),
                *(callbacks or ()),
            ]
            booster = lightgbm.train(settings, dataset, num_boost_round, callbacks=hooks, **options)
        _check_same_model(trainers, booster, audience.trainers)
        _binned_together.add(dataset)
        audience.send_model(booster)
        return booster

    def work() -> "lightgbm.Booster":
        lack_rows = group.exchange(is_empty(dataset, params))
        ranks = [rank for rank, empty in enumerate(lack_rows) if not empty]
        lack_validation = [is_empty(each, params) for each in valid_sets]
        if not ranks:
            raise ValueError("no member has any rows to train on")
        audience = Audience(group, ranks)
        if group.rank not in ranks:
            if callbacks or not all(lack_validation):
                _log.warning(_NOT_TRAINING, group.rank)
            return audience.receive_model(params)
        if any(lack_validation):
            raise ValueError(
                f"one of rank {group.rank}'s valid_sets has no rows, which LightGBM refuses; a "
                "member that trains needs some in each, and may have the same ones as the others"
            )
        if len(ranks) == group.size:
            return fit(group, audience)
        with contextlib.closing(group.subgroup(ranks)) as trainers:
            return fit(trainers, audience)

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


def _check_bins(dataset: "lightgbm.Dataset") -> None:
    binned_alone = dataset._handle is not None and dataset.reference is None
    if binned_alone and dataset not in _binned_together:
        raise ValueError(
            "this Dataset is already constructed, so its bins come from this member's rows alone "
            "and differ from the others'; pass a new Dataset, and let train() construct it"
        )


def _check_same_model(trainers: Group, booster: "lightgbm.Booster", ranks: list[int]) -> None:
    """Raises on all trainers if their models differ. `ranks` are theirs in the whole group."""
    lines = _PREDICTIVE_LINES.findall(booster.model_to_string(num_iteration=-1))
    lines.append(repr(booster.pandas_categorical))  # what each category's code stands for
    digests = trainers.exchange(hashlib.sha256("\n".join(lines).encode()).digest())
    if others := [ranks[index] for index, digest in enumerate(digests) if digest != digests[0]]:
        raise GanglineError(
            f"LightGBM built another model on rank {others[0]} than on rank {ranks[0]}; all "
            "members need the same params and columns, and LightGBM cannot distribute linear_tree"
        )


class _AfterIteration:
    """A LightGBM callback that raises the network's error, and averages the metrics."""

    def __init__(self, network: Network, audience: Audience) -> None:
        self._network, self._audience = network, audience
        self.order = -float("inf")  # before the user's callbacks, which might save a spoilt model

    def __call__(self, env: Any) -> None:
        self._network.check()
        group = self._network.group
        if env.iteration == env.begin_iteration:  # find a mismatch now, not after the last round
            _check_same_model(group, env.model, self._audience.trainers)
        self._audience.end_round()
        if results := env.evaluation_result_list:
            means = group.all_reduce(np.array([result[2] for result in results], float), "mean")
            results[:] = map(_with_value, results, means.tolist())


def _with_value(result: Any, value: float) -> Any:
    fields = (*result[:2], value, *result[3:])
    return fields if type(result) is tuple else type(result)(*fields)  # a tuple in old releases
