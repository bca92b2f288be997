"""A seeded random program of every call, which checks each result against numpy.

All members draw the same *plan*: which call comes next, on which group, with which shapes and
values. So each can work out the others' inputs. Each member also draws *habits* of its own, which
must make no difference: how its arrays lie in memory, whether it gives `out` or `timeout`, and
whether it waits for a call now or later.
"""

import hashlib
import random
from collections import deque
from math import prod

import numpy as np

from gangline import GroupAborted
from tests.support.arrays import (
    DTYPES,
    OPERATORS,
    assert_reduced,
    assert_same,
    operators_for,
    sample,
)

KIB = 1024
LAYOUTS = ["C", "C", "Fortran", "strided", "reversed", "permuted", "swapped", "unaligned"]
FILLER = 0xA5
NUMBER_TYPES = {"?": bool, "q": int, "d": float, "D": complex}


class Placed:
    """A copy of `values` in the middle of a block of filler, which shows any stray write."""

    def __init__(self, values, rng):
        layouts = {rng.choice(LAYOUTS), rng.choice(LAYOUTS)}
        dtype, axes = values.dtype, list(range(values.ndim))
        if "swapped" in layouts and dtype.kind in "iufc":
            dtype = dtype.newbyteorder()
        if "Fortran" in layouts:
            axes.reverse()
        if "permuted" in layouts:
            rng.shuffle(axes)
        steps = [rng.choice([1, 2]) if "strided" in layouts else 1 for _ in axes]
        shape = [values.shape[axis] * step for axis, step in zip(axes, steps, strict=True)]
        if "reversed" in layouts:
            steps = [step * rng.choice([-1, -1, 1]) for step in steps]
        self._block = np.full(prod(shape) * dtype.itemsize + 64, FILLER, np.uint8)
        whole = np.ndarray(shape, dtype, self._block, 32 + ("unaligned" in layouts))
        view = whole[(*(slice(None, None, step) for step in steps), ...)]
        self.array = view.transpose([axes.index(axis) for axis in range(values.ndim)])
        self.array[...] = values

    def assert_no_stray_write(self):
        size = self.array.itemsize
        self.array.view(f"V{size}")[...] = np.void(bytes([FILLER] * size))
        assert (self._block == FILLER).all()


class Step:
    """One member's part in one step. Each call's method makes the call and says how to check it."""

    def __init__(self, program, group, number):
        self.program, self.group, self.number = program, group, number
        self.rank, self.size, self.ranks = group.rank, group.size, range(group.size)
        self.seed = (program.seed, number)
        self.plan, self.habits = random.Random(repr(self.seed)), program.habits
        self.op = self.plan.choice([*OPERATORS, "sum", "sum", "mean"])
        self.dtype = self.draw_dtype()
        self.root = self.plan.randrange(self.size)
        self.row = self.plan.choice([(), (), (), (1,), (3,), (2, 4), (3, 1, 2), (0,)])
        self.placed, self.inputs, self.calls = [], [], []

    # The plan.

    def draw_dtype(self):
        return self.plan.choice([dtype for dtype in DTYPES if self.op in operators_for(dtype)])

    def draw_shape(self, dtype=None):
        """The size is tiny, or just to either side of one at which the engine changes its ways."""
        row_size = max(1, prod(self.row) * (self.dtype if dtype is None else dtype).itemsize)
        limit = self.plan.choice([0, 0, 100, 100, 16 * KIB // self.size, 16 * KIB, 64 * KIB])
        if self.plan.random() < 0.02:
            limit = 600 * KIB  # more than a link holds
        return (limit // row_size + self.plan.choice([0, 1]), *self.row)

    def draw_any_shape(self, dtype=None):
        return () if self.plan.random() < 0.1 else self.draw_shape(dtype)

    def values(self, shape, *key, dtype=None):
        dtype = self.dtype if dtype is None else dtype
        if shape and (self.number + sum(key)) % 7 == 0:
            return np.broadcast_to(sample((*self.seed, *key), shape[1:], dtype, self.op), shape)
        return sample((*self.seed, *key), shape, dtype, self.op)

    # The habits.

    def flip(self):
        return self.habits.random() < 0.5

    def writable(self, values):
        self.placed.append(Placed(values, self.habits))
        return self.placed[-1].array

    def readable(self, values):
        """An input, which the call must leave as it is."""
        array = values if not values.flags.writeable else self.writable(values)
        self.inputs.append((array, values))
        return array

    def blank(self, like):
        return self.writable(np.zeros(like.shape, like.dtype))

    def call(self, check, name, *args, background=None, **options):
        if self.flip():
            options["timeout"] = 600
        if background or self.flip():
            self.calls.append((getattr(self.group, f"{name}_async")(*args, **options), check))
        else:
            check(getattr(self.group, name)(*args, **options))

    def finish(self):
        for future, check in self.calls:
            check(future.result())
        for array, values in self.inputs:
            assert_same(array, values)
        for placed in self.placed:
            placed.assert_no_stray_write()

    # The checks.

    def expect(self, want, out=None):
        def check(got):
            assert out is None or got is out
            if want is None:
                assert got is None
            elif isinstance(want, list):
                for each, wanted in zip(got, want, strict=True):
                    assert_same(each, wanted)
            else:
                assert_same(got, want)

        return check

    def check_reduced(self, got, inputs, key):
        got = got if got.dtype.isnative else got.astype(got.dtype.newbyteorder("="))
        assert_reduced(got, inputs, self.op)
        members = tuple(self.program.members[id(self.group)])
        self.program.bits[self.number, members, key] = hashlib.sha1(got.tobytes()).digest()

    # The calls that take numbers and containers.

    def draw_leaves(self, numbers):
        """Returns each leaf's values by rank, and its type if it is given as a number."""
        leaves = []
        for index in range(self.plan.choice([1, 1, 1, 0, 2, 5])):
            dtype = self.draw_dtype() if self.plan.random() < 0.5 else self.dtype
            shape, kind = self.draw_any_shape(dtype), None
            if numbers and self.plan.random() < 0.3:
                python = NUMBER_TYPES.get(dtype.char.replace("l", "q"))
                shape, kind = (), python or dtype.type
            values = [self.values(shape, rank, index, dtype=dtype) for rank in self.ranks]
            if kind is int:  # whose sum or product must fit in 64 bits
                values = [np.array(each % 7 + 1, dtype) for each in values]
            leaves.append((values, kind))
        return leaves

    def draw_nesting(self, count):
        """Returns a function that puts leaves into containers, and one that takes them out."""
        if count == 1 and self.plan.random() < 0.7:
            return (lambda leaves: leaves[0]), (lambda tree: [tree])
        if self.plan.random() < 0.5:
            return self.habits.choice([list, tuple]), list

        def nest(leaves):
            items = [(f"k{i}", (leaf, []) if i % 2 else leaf) for i, leaf in enumerate(leaves)]
            self.habits.shuffle(items)
            return dict(items)

        return nest, lambda tree: [
            tree[f"k{i}"][0] if i % 2 else tree[f"k{i}"] for i in range(count)
        ]

    def give(self, values, kind, place):
        if kind is None:
            return place(values)
        return values.item() if kind in NUMBER_TYPES.values() else values[()]

    def take(self, got, given, dtype):
        if isinstance(given, np.ndarray):
            assert got is given
            return got
        assert type(got) is type(given)
        return np.array(got, dtype)

    def reduction(self, name, *root):
        numbers = self.plan.random() < 0.5
        leaves = self.draw_leaves(numbers)
        nest, unnest = self.draw_nesting(len(leaves))
        gets = not root or self.rank == self.root
        apart = not numbers and self.flip()
        place = self.writable if gets and not apart else self.readable
        given = [self.give(values[self.rank], kind, place) for values, kind in leaves]
        targets = [self.blank(values[0]) for values, _ in leaves] if apart else given

        def check(tree):
            for index, got in enumerate(unnest(tree)):
                inputs = leaves[index][0]
                self.check_reduced(self.take(got, targets[index], inputs[0].dtype), inputs, index)

        out = nest(targets) if apart else None
        self.call(check if gets else self.expect(None), name, nest(given), self.op, *root, out=out)

    def all_reduce(self):
        self.reduction("all_reduce")

    def reduce(self):
        self.reduction("reduce", self.root)

    def broadcast(self):
        leaves = self.draw_leaves(numbers=True)
        nest, unnest = self.draw_nesting(len(leaves))
        place = self.readable if self.rank == self.root else self.writable
        given = [self.give(values[self.rank], kind, place) for values, kind in leaves]

        def check(tree):
            for got, mine, (values, _) in zip(unnest(tree), given, leaves, strict=True):
                assert_same(self.take(got, mine, values[0].dtype), values[self.root])

        self.call(check, "broadcast", nest(given), self.root)

    # The calls that deal arrays out, or collect them.

    def gathering(self, name, *root):
        shapes = [self.draw_shape() if self.row else self.draw_any_shape() for _ in self.ranks]
        parts = [self.values(shape, rank) for rank, shape in enumerate(shapes)]
        rows = [np.atleast_1d(part) for part in parts]
        x, want, out = self.readable(parts[self.rank]), np.concatenate(rows), None
        way = self.habits.choice(["new", "new", "out", "list", "in place"])
        if root and self.rank != self.root:
            want = None
        elif way == "out":
            out = self.blank(want)
        elif way == "list":
            want, out = rows, [self.blank(each) for each in rows]
        elif way == "in place":
            out, start = np.zeros(want.shape, want.dtype), sum(map(len, rows[: self.rank]))
            x = out[start : start + len(rows[self.rank])]
            x[...] = rows[self.rank]
        self.call(self.expect(want, out), name, x, *root, out=out)

    def all_gather(self):
        self.gathering("all_gather")

    def gather(self):
        self.gathering("gather", self.root)

    def scatter(self):
        dtypes = [self.draw_dtype() for _ in self.ranks]
        parts = [self.values(self.draw_any_shape(d), to, dtype=d) for to, d in enumerate(dtypes)]
        xs = [self.readable(part) for part in parts] if self.rank == self.root else None
        out = self.blank(parts[self.rank]) if self.flip() else None
        self.call(self.expect(parts[self.rank], out), "scatter", xs, self.root, out=out)

    def reduce_scatter(self):
        if self.plan.random() < 0.5:
            shapes = [self.draw_any_shape() for _ in self.ranks]
            x = [self.readable(self.values(s, self.rank, to)) for to, s in enumerate(shapes)]
            inputs = [self.values(shapes[self.rank], rank, self.rank) for rank in self.ranks]
        else:
            shape = self.draw_shape()
            wholes = [self.values(shape, rank) for rank in self.ranks]
            x = self.readable(wholes[self.rank])
            inputs = [np.array_split(whole, self.size)[self.rank] for whole in wholes]
        out = self.blank(inputs[0]) if self.flip() else None
        if not isinstance(x, list) and self.habits.random() < 0.2:
            x = np.array(wholes[self.rank], order="C")
            out = np.array_split(x, self.size)[self.rank]

        def check(got):
            assert out is None or got is out
            self.check_reduced(got, inputs, self.rank)

        self.call(check, "reduce_scatter", x, self.op, out=out)

    def all_to_all(self):
        shapes = [[self.draw_shape() for _ in self.ranks] for _ in self.ranks]
        xs = [self.readable(self.values(shapes[self.rank][to], self.rank, to)) for to in self.ranks]
        want = [self.values(shapes[src][self.rank], src, self.rank) for src in self.ranks]
        out = [self.blank(each) for each in want] if self.flip() else None
        self.call(self.expect(want, out), "all_to_all", xs, out=out)

    def sync(self):
        self.call(self.expect(None), "sync")

    def barrier(self):
        self.group.barrier()

    # Messages.

    def messages(self):
        """Members receive their messages in any order that keeps the order within each tag."""
        inboxes = {}
        for index in range(2 * self.size):
            src, dst = self.plan.choice(self.ranks), self.plan.choice(self.ranks)
            tag, shape = self.plan.choice([0, 1, -5]), self.draw_any_shape()
            if src == self.rank:
                x = self.readable(self.values(shape, index))
                self.call(self.expect(None), "send", x, dst, tag=tag, background=True)
            if dst == self.rank:
                inboxes.setdefault((src, tag), deque()).append(self.values(shape, index))
        turns = [key for key, inbox in inboxes.items() for _ in inbox]
        self.habits.shuffle(turns)
        for src, tag in turns:
            want = inboxes[src, tag].popleft()
            x = self.blank(want)
            self.call(self.expect(want, x), "recv", x, src, tag=tag, background=src == self.rank)

    def recv_any(self):
        shape, tag = self.draw_any_shape(), 100 + self.number
        if self.rank != self.root:
            x = self.readable(self.values(shape, self.rank))
            return self.call(self.expect(None), "send", x, self.root, tag=tag)
        unheard = set(self.ranks) - {self.root}
        for _ in range(self.size - 1):
            x = self.blank(self.values(shape))

            def check(src, x=x):
                unheard.remove(src)
                assert_same(x, self.values(shape, src))

            self.call(check, "recv_any", x, tag=tag)

    def sendrecv(self):
        targets = self.plan.sample(self.ranks, self.size)
        shapes, tag = [self.draw_any_shape() for _ in self.ranks], self.plan.choice([0, 1])
        src = targets.index(self.rank)
        x = self.readable(self.values(shapes[self.rank], self.rank))
        want = self.values(shapes[src], src)
        out = self.blank(want)
        self.call(self.expect(want, out), "sendrecv", x, targets[self.rank], out, src, tag=tag)


CALLS = [
    *[Step.all_reduce, Step.all_reduce, Step.reduce, Step.broadcast, Step.reduce_scatter],
    *[Step.all_gather, Step.gather, Step.scatter, Step.all_to_all, Step.sync, Step.barrier],
    *[Step.messages, Step.recv_any, Step.sendrecv],
]


class Program:
    def __init__(self, group, seed, habits=0):
        self.seed, self.world, self.subgroup = seed, group, None
        self.plan = random.Random(seed)
        self.habits = random.Random(repr((seed, habits, group.rank)))
        self.members = {id(group): range(group.size)}
        self.bits = {}  # a digest of each reduction's result, which no habit may change
        self._unfinished = deque()
        self._steps = 0

    def run(self, steps):
        """Returns `bits`. If the generation ends, the calls that did succeed are still checked."""
        try:
            for _ in range(steps):
                self._step()
                while len(self._unfinished) > self.habits.choice([0, 3, 6, 6, 6]):
                    self._finish_oldest()
            while self._unfinished:
                self._finish_oldest()
        except GroupAborted:
            for step in self._unfinished:
                for future, check in step.calls:
                    if not future.exception():
                        check(future.result())
            raise
        return self.bits

    def _step(self):
        self._steps += 1
        if self.plan.random() < 0.04:
            self._split()
        call = self.plan.choice(CALLS)
        group = self.subgroup if self.plan.random() < 0.25 else self.world
        if group is not None:
            step = Step(self, group, self._steps)
            self._unfinished.append(step)
            call(step)

    def _finish_oldest(self):
        self._unfinished.popleft().finish()

    def _split(self):
        """The last subgroup is dropped once its calls are over, whatever the others are doing."""
        ranks = range(self.world.size)
        colors = [self.plan.choice([0, 0, 0, 1, 1, None]) for _ in ranks]
        keys = [self.plan.randrange(3) for _ in ranks]
        mine = colors[self.world.rank]
        self.subgroup = self.world.split(mine, key=keys[self.world.rank])
        if mine is not None:
            members = sorted((rank for rank in ranks if colors[rank] == mine), key=keys.__getitem__)
            assert members[self.subgroup.rank] == self.world.rank
            self.members[id(self.subgroup)] = members


def assert_same_bits(results):
    seen = {}
    for bits in results:
        for key, digest in bits.items():
            assert seen.setdefault(key, digest) == digest, f"step, members and array: {key}"
    assert seen
