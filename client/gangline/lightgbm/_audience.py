"""Gives the model to the members that have no rows, and so do not train.

The first trainer broadcasts a length to the whole group: 0 after each round, and at the end that of
the model, which follows. The zeros keep a long training from running into the others' call timeout.
"""

import json
from collections import OrderedDict, defaultdict
from typing import Any

import lightgbm
import numpy as np

from gangline import Group


class Audience:
    """The members of `group` that are not among the `trainers`. There may be none."""

    def __init__(self, group: Group, trainers: list[int]) -> None:
        self.trainers = trainers
        self._group = group
        self._present = len(trainers) < group.size

    def end_round(self) -> None:
        if self._present:
            self._broadcast(b"")

    def send_model(self, booster: "lightgbm.Booster") -> None:
        if self._present:
            model = booster.model_to_string(num_iteration=-1)
            fields = [model, booster.best_iteration, booster.best_score]
            self._broadcast(json.dumps(fields, default=float).encode())

    def receive_model(self, params: dict[str, Any]) -> "lightgbm.Booster":
        while not (message := self._broadcast(b"")):
            pass
        model, best_iteration, best_score = json.loads(message)
        booster = lightgbm.Booster(model_str=model)
        booster.params |= params
        booster.best_iteration = best_iteration
        scores = {name: OrderedDict(metrics) for name, metrics in best_score.items()}
        booster.best_score = defaultdict(OrderedDict, scores)
        return booster

    def _broadcast(self, message: bytes) -> bytes:
        """Returns the first trainer's message."""
        group, root = self._group, self.trainers[0]
        if not (length := group.broadcast(len(message), root)):
            return b""
        buffer = bytearray(message if group.rank == root else length)
        group.broadcast(np.frombuffer(buffer, np.uint8), root)
        return bytes(buffer)
