"""Four workers train a small network on handwritten digits, and one of them is killed on the way.

Run it as `python examples/digits.py`: it starts its own workers with `gangline run`. Each takes a
share of every batch, so the result does not depend on how many there are.
"""

import argparse
import logging
import os
import signal
import sys
import time
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

import gangline
from gangline.elastic import State

Array = Any  # of numpy or cupy

HIDDEN = 128
BATCH = 128
LEARNING_RATE = 0.2
HELD_OUT = 389  # which leaves 11 whole batches


@dataclass(frozen=True)
class Digits:
    images: Array
    labels: Array
    test_images: Array
    test_labels: Array

    @classmethod
    def load(cls, xp: ModuleType) -> "Digits":
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(images))
        images, labels = xp.asarray(images[order] / 16), xp.asarray(labels[order])
        return cls(images[HELD_OUT:], labels[HELD_OUT:], images[:HELD_OUT], labels[:HELD_OUT])


def initial_weights(xp: ModuleType) -> list[Array]:
    random = np.random.default_rng(0)
    first, second = random.normal(0, 0.1, (64, HIDDEN)), random.normal(0, 0.1, (HIDDEN, 10))
    return [xp.asarray(each) for each in (first, np.zeros(HIDDEN), second, np.zeros(10))]


def forward(xp: ModuleType, weights: list[Array], images: Array) -> tuple[Array, Array]:
    """Returns the hidden layer, and each class's probability."""
    hidden = xp.tanh(images @ weights[0] + weights[1])
    scores = hidden @ weights[2] + weights[3]
    odds = xp.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def gradients(xp: ModuleType, weights: list[Array], images: Array, labels: Array) -> list[Array]:
    """Returns the gradients of the cross-entropy, summed over the images."""
    hidden, chances = forward(xp, weights, images)
    outer = chances - (labels[:, None] == xp.arange(10))
    inner = (outer @ weights[2].T) * (1 - hidden**2)
    return [images.T @ inner, inner.sum(axis=0), hidden.T @ outer, outer.sum(axis=0)]


def evaluate(xp: ModuleType, weights: list[Array], data: Digits) -> str:
    _, chances = forward(xp, weights, data.test_images)
    loss = float(-xp.log(chances[xp.arange(HELD_OUT), data.test_labels]).mean())
    accuracy = float((chances.argmax(axis=1) == data.test_labels).mean())
    return f"held-out loss {loss:.6f}, accuracy {accuracy:.2%}"


class Worker:
    def __init__(self, xp: ModuleType, data: Digits, epochs: int, doomed: bool = False) -> None:
        self.xp, self.data, self.epochs, self.doomed = xp, data, epochs, doomed
        self.batches = len(self.data.labels) // BATCH
        self.last_step = time.monotonic()  # when the latest step finished
        self.failed = False

    def train(self, group: gangline.Group, state: State) -> None:
        """Called again, with the last committed state, after each change of membership."""
        say(group, f"generation {group.generation}: {group.size} workers from step {state['step']}")
        try:
            while state["step"] < self.epochs * self.batches:
                self.step(group, state)
                self.report(group, state)
                state.commit()
        except gangline.GroupAborted as error:  # caught only to be shown
            say(group, f"step {state['step']} stopped: {error}")
            self.failed = error.reason != "resize"
            raise
        say(group, f"finished: {evaluate(self.xp, state['weights'], self.data)}")

    def step(self, group: gangline.Group, state: State) -> None:
        if self.doomed and state["step"] >= self.epochs * self.batches // 4:
            os.kill(os.getpid(), signal.SIGKILL)
        epoch, batch = divmod(state["step"], self.batches)
        order = np.random.default_rng(epoch).permutation(len(self.data.labels))
        mine = self.xp.asarray(order[batch * BATCH :][:BATCH][group.rank :: group.size])
        sums = gradients(self.xp, state["weights"], self.data.images[mine], self.data.labels[mine])
        for weight, total in zip(state["weights"], group.all_reduce(sums), strict=True):
            weight -= LEARNING_RATE / BATCH * total
        state["step"] += 1

    def report(self, group: gangline.Group, state: State) -> None:
        pause, self.last_step = time.monotonic() - self.last_step, time.monotonic()
        if self.failed:
            say(group, f"recovered: {pause * 1000:.0f} ms from the last good step to the next")
            self.failed = False
        epoch, batch = divmod(state["step"], self.batches)
        if group.rank == 0 and batch == 0 and epoch % max(1, self.epochs // 10) == 0:
            scores = evaluate(self.xp, state["weights"], self.data)
            say(group, f"epoch {epoch:3} of {self.epochs}: {scores}")


def say(group: gangline.Group, text: str) -> None:
    if group.rank == 0:
        print(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--undisturbed", action="store_true", help="kill no worker")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=400)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        xp = gangline.cuda.require() if options.device == "cuda" else np
    except gangline.GanglineError as error:
        sys.exit(f"{parser.prog}: {error}")

    if "GANGLINE_JOB" not in os.environ:
        launcher = [sys.executable, "-m", "gangline", "run", "-n", "4", "--min-size", "3"]
        os.execv(sys.executable, [*launcher, __file__, *sys.argv[1:]])

    logging.getLogger("gangline").setLevel(logging.ERROR)  # rank 0 prints the failures itself
    # The launcher starts a replacement without a rank, so only one worker ever dies.
    doomed = os.environ.get("GANGLINE_RANK") == "2" and not options.undisturbed
    worker = Worker(xp, Digits.load(xp), options.epochs, doomed)
    gangline.elastic.run(worker.train, State(weights=initial_weights(xp), step=0), grow=True)


if __name__ == "__main__":
    main()
