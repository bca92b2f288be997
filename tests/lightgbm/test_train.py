import os
import signal
import socket
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import gangline
from tests.support.gang import tell
from tests.support.warm import preloaded

pytestmark = pytest.mark.slow

PARAMS = {"objective": "binary", "num_leaves": 8, "num_threads": 1, "verbosity": -1}


@pytest.fixture(scope="module", autouse=True)
def warm_members():
    with preloaded("gangline.lightgbm"):
        yield


def rows(rank, count=None, columns=7):
    """Shares differ in size and in distribution, so that a model of one alone is another model."""
    random = np.random.default_rng(rank)
    x = random.normal(rank / 2, 1, (count or 400 + 150 * rank, columns))
    x[:, 1] = random.integers(0, 6, len(x))
    noise = random.normal(0, 0.5, len(x))
    return x, (x[:, 0] * x[:, -1] + (x[:, 1] % 3 == 1) + noise > 0.8).astype(float)


def share(rank, **shape):
    import lightgbm

    return lightgbm.Dataset(*rows(rank, **shape), categorical_feature=[1])


def splits_and_leaves(booster):
    splits, leaves = [], []

    def walk(node):
        if "leaf_value" in node:
            leaves.append(node["leaf_value"])
        else:
            splits.append((node["split_feature"], node["threshold"], node["internal_count"]))
            walk(node["left_child"])
            walk(node["right_child"])

    for tree in booster.dump_model()["tree_info"]:
        walk(tree["tree_structure"])
    return splits, leaves


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


VARIANTS = [
    {"tree_learner": "data"},
    {"tree_learner": "voting", "top_k": 2},
    {"tree_learner": "data", "objective": "multiclass", "num_class": 2},
    {"tree_learner": "data", "objective": "l1"},
    {"tree_learner": "data", "bagging_fraction": 0.7, "bagging_freq": 1, "feature_fraction": 0.7},
]


@pytest.mark.parametrize("n", [2, 3])
def test_builds_the_trees_of_socket_mode_with_bins_from_all_rows(gang, n):
    def member(group):
        import lightgbm

        x, y = map(np.concatenate, zip(*map(rows, range(n)), strict=True))
        bins = lightgbm.Dataset(x, y, categorical_feature=[1], params={"pre_partition": True})
        bins.construct()
        for variant in VARIANTS:
            params = PARAMS | variant
            ours = splits_and_leaves(gangline.lightgbm.train(group, params, share(group.rank), 10))

            ports = group.exchange(free_ports(n))[0]
            sockets = {
                "machines": [f"127.0.0.1:{port}" for port in ports],
                "local_listen_port": ports[group.rank],
                "pre_partition": True,
            }
            dataset = share(group.rank).set_reference(bins)
            booster = lightgbm.train(params | sockets, dataset, 10).free_network()
            theirs = splits_and_leaves(booster)

            assert ours[0] == theirs[0], variant
            np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-9, atol=1e-12)
            assert len(ours[0]) >= 10
            assert ours != splits_and_leaves(lightgbm.train(params, share(group.rank), 10))

    gang(n, member)


def test_learns_from_every_members_rows_by_default(gang):
    def member(group):
        before = threading.active_count()
        dataset = share(group.rank, columns=2)  # fewer columns than members: some blocks are empty
        first = gangline.lightgbm.train(group, PARAMS, dataset, 3)
        again = gangline.lightgbm.train(group, PARAMS, dataset, 3)
        assert splits_and_leaves(first) == splits_and_leaves(again)
        assert threading.active_count() == before
        return splits_and_leaves(first)[0][0][2]

    assert gang(3, member) == [400 + 550 + 700] * 3


def test_a_group_of_one_trains_as_lightgbm_does(gang):
    def member(group):
        import lightgbm

        ours = gangline.lightgbm.train(group, PARAMS, share(0), 5)
        assert splits_and_leaves(ours) == splits_and_leaves(lightgbm.train(PARAMS, share(0), 5))

    gang(1, member)


def test_members_with_their_own_validation_rows_stop_together(gang):
    def member(group):
        import lightgbm

        x, y = rows(10 + group.rank, 60)
        dataset, history = share(group.rank), {}
        booster = gangline.lightgbm.train(
            group,
            PARAMS | {"metric": "l2", "early_stopping_round": 3},
            dataset,
            500,
            valid_sets=[lightgbm.Dataset(x, y, reference=dataset)],
            callbacks=[lightgbm.record_evaluation(history)],
        )
        own = np.mean((booster.predict(x) - y) ** 2)
        return booster.best_iteration, history["valid_0"]["l2"], own

    (best, curve, own), (other_best, other_curve, other_own) = gang(2, member)
    assert (best, curve) == (other_best, other_curve)
    assert len(curve) == best + 3
    assert own != pytest.approx(other_own)
    assert curve[best - 1] == pytest.approx((own + other_own) / 2)


class Failing:
    """A group that aborts in place of one of LightGBM's collectives."""

    def __init__(self, group, at):
        self._group, self._left = group, at

    def __getattr__(self, name):
        if name in ("all_gather", "all_to_all"):
            self._left -= 1
            if self._left == -1:
                self._group.abort("on purpose")
        return getattr(self._group, name)


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda each: "-".join(map(str, each.values())))
def test_a_failure_in_any_collective_raises_and_harms_nothing(gang, variant):
    def member(group):
        params = PARAMS | variant | {"num_leaves": 3}
        for at in range(200):
            victim = Failing(group, at) if group.rank == 1 else group
            try:
                gangline.lightgbm.train(victim, params, share(group.rank, columns=2), 2)
                break
            except gangline.GroupAborted as error:
                assert (error.reason, error.rank) == ("aborted", 1)
                group = group.rejoin()
        assert 5 < at < 199

    gang(3, member)


def test_a_killed_member_is_named_and_no_callback_sees_a_spoilt_model(gang):
    def member(group):
        rounds = []

        def watch(env):
            rounds.append(env.iteration)
            if group.rank == 1 and env.iteration == 3:
                os.kill(os.getpid(), signal.SIGKILL)

        watch.order = -10
        with pytest.raises(gangline.GroupAborted) as caught:
            gangline.lightgbm.train(group, PARAMS, share(group.rank), 10, callbacks=[watch])
        return caught.value.reason, caught.value.rank, rounds

    survivor, _ = gang.start(2, member)
    reason, rank, rounds = survivor.result()
    assert (reason, rank) == ("died", 1)
    assert rounds in ([0, 1, 2], [0, 1, 2, 3])


def test_ctrl_c_stops_every_member(gang):
    def member(group):
        def watch(env):
            if group.rank == 0 and env.iteration == 2:
                tell()

        gangline.lightgbm.train(group, PARAMS, share(group.rank), 10**6, callbacks=[watch])

    first, second = gang.start(2, member)
    first.hear()
    first.signal(signal.SIGINT)
    assert isinstance(first.outcome(), KeyboardInterrupt)
    assert "rank 0" in str(second.outcome())


def test_what_would_train_alone_or_on_other_bins_is_refused(gang):
    def member(group):
        def refused(text, params, dataset=None, kind=ValueError):
            with pytest.raises(kind, match=text):
                dataset = share(group.rank) if dataset is None else dataset
                gangline.lightgbm.train(group, PARAMS | params, dataset, 2)

        refused("must be 'data' or 'voting'", {"tree_type": "serial"})
        refused("lists machines", {"workers": "127.0.0.1:1"})
        refused("num_machines is 5, but the group has 2", {"num_machine": 5})
        refused("already constructed", {}, share(group.rank).construct())
        refused("not ndarray", {}, rows(0)[0], TypeError)
        different = "another model on rank 1"
        refused(different, {"learning_rate": 0.1 + group.rank}, kind=gangline.GanglineError)
        refused(different, {"linear_tree": True}, kind=gangline.GanglineError)
        return gangline.lightgbm.train(group, PARAMS, share(group.rank), 2).num_trees()

    assert gang(2, member) == [2, 2]
