"""Deals with the two things that LightGBM computes on each member alone, and then averages.

One is the score that boosting starts from, which for many objectives is a function of the labels'
mean. The members' unweighted mean of that is far off if the rows are ordered, so it is replaced
with the value for all the rows.

The other is the leaf values of the objectives that need a percentile. They cannot be reached from
outside, and nor can a random forest's first score, which is computed before any callback. So there
the user gets a warning if the members' labels differ.
"""

import logging
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gangline.lightgbm._network import Network
from gangline.lightgbm._params import is_set, param

_log = logging.getLogger("gangline.lightgbm")

_EPSILON = float(np.float32(1e-15))  # LightGBM keeps a chance this far from 0 and from 1


def _logit(mean: Any) -> Any:
    chance = mean.clip(_EPSILON, 1 - _EPSILON)
    return np.log(chance / (1 - chance))


# The first score for a mean label, by LightGBM's main name for each objective.
_START: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("regression", "huber", "fair"), lambda mean: mean),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), np.log),
    "cross_entropy": _logit,
    "cross_entropy_lambda": lambda mean: np.log(np.expm1(mean)),
}
_PERCENTILES = ("regression_l1", "quantile", "mape")

_UNLIKE = (
    "the members' labels differ in distribution, and for the objective %r LightGBM averages each "
    "member's own %s, so the model will be worse than one trained alone; shuffle the rows"
)


class BeforeFirstRound:
    """A LightGBM callback that compares the members' labels."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.before_iteration = True
        self.order = float("inf")  # after the user's callbacks, so that the round comes next

    def __call__(self, env: Any) -> None:
        group = self._network.group
        if env.iteration != env.begin_iteration or group.size == 1:
            return
        self._network.check()
        # The line is like "objective=regression sqrt". A custom objective has none.
        line = re.search(r"^objective=(.*)", env.model.model_to_string(num_iteration=1), re.M)
        objective, *options = line[1].split() if line else [""]
        dataset = env.model.train_set
        labels = dataset.get_label().astype(np.float64)
        if "sqrt" in options:
            labels = np.sign(labels) * np.sqrt(np.abs(labels))
        weight = dataset.get_weight()
        weights = np.ones(len(labels)) if weight is None else np.asarray(weight, np.float64)
        with np.errstate(all="ignore"):  # a member's weights may all be 0
            mine = [weights.sum(), weights @ labels, len(labels), labels.mean(), labels.var()]
            totals, sums, *spread = group.all_gather(np.array([mine])).T
            means = np.append(sums / totals, sums.sum() / totals.sum())
            starts = _START[objective](means) if objective in _START else None
        inexact = "percentile" if objective in _PERCENTILES else None
        averages = is_set(env.params, "boost_from_average", True)
        if starts is not None and averages and dataset.get_init_score() is None:
            if str(param(env.params, "boosting")).lower() in ("rf", "random_forest"):
                inexact = "first score in a random forest"
            else:
                self._network.replace_next(starts[:-1], starts[-1])
        if inexact and group.rank == 0 and _unlike(*spread):
            _log.warning(_UNLIKE, objective, inexact)


def _unlike(counts: Any, means: Any, variances: Any) -> bool:
    """Whether the members' means differ by enough to matter, and by more than chance would give."""
    between = np.average((means - np.average(means, weights=counts)) ** 2, weights=counts)
    total = between + np.average(variances, weights=counts)
    # For shuffled rows, rows * between / total is chi-squared, with a mean of the members less one.
    return bool(between > total * max(0.01, (2 * len(counts) + 20) / counts.sum()))
