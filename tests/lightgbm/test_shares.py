"""However the rows are shared out, the model is as good as one trained on a single machine."""

import logging
import time

import numpy as np
import pytest

import gangline
from tests.support.warm import preloaded

pytestmark = pytest.mark.slow

PARAMS = {"objective": "regression", "num_threads": 1, "verbosity": -1}


@pytest.fixture(scope="module", autouse=True)
def warm_members():
    with preloaded("gangline.lightgbm", "sklearn.datasets"):
        yield


def mine(group, count):
    """Returns this member's contiguous share of `count` rows."""
    return slice(count * group.rank // group.size, count * (group.rank + 1) // group.size)


def logged():
    """Returns the list to which the module's warnings are added from now on."""
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("gangline.lightgbm").addHandler(handler)
    return warnings


def rmse(booster, x, y):
    return float(np.sqrt(np.mean((booster.predict(x) - y) ** 2)))


def log_loss(booster, x, y):
    chances = booster.predict(x)
    right = np.abs(1 - y - chances) if chances.ndim == 1 else chances[np.arange(len(y)), y]
    return float(-np.mean(np.log(right)))


@pytest.mark.parametrize("n", [2, 3, 4])
def test_the_error_on_real_tables_in_any_order_is_within_a_tenth_of_training_alone(gang, n):
    def member(group):
        import lightgbm
        from sklearn import datasets

        ratios = {}
        for load, objective, error, feature in [
            (datasets.load_diabetes, {}, rmse, 2),  # the body mass index
            (datasets.load_breast_cancer, {"objective": "binary"}, log_loss, 22),  # a perimeter
            (datasets.load_wine, {"objective": "multiclass", "num_class": 3}, log_loss, 12),
        ]:
            x, y = load(return_X_y=True)
            held_out = np.arange(len(y)) % 4 == 0
            test, x, y = (x[held_out], y[held_out]), x[~held_out], y[~held_out]
            params = PARAMS | objective | {"num_leaves": 6}
            alone = error(lightgbm.train(params, lightgbm.Dataset(x, y), 20), *test)
            for name, order in {
                "shuffled": np.random.default_rng(0).permutation(len(y)),
                "by label": np.argsort(y, stable=True),
                "by a feature": np.argsort(x[:, feature], stable=True),
            }.items():
                even = order[mine(group, len(y))]
                uneven = np.split(order, 10 * np.arange(1, n))[group.rank]  # the last has most
                for shares, rows in {"even": even, "uneven": uneven}.items():
                    dataset = lightgbm.Dataset(x[rows], y[rows])
                    booster = gangline.lightgbm.train(group, params, dataset, 20)
                    ratios[load.__name__, name, shares] = error(booster, *test) / alone
        return ratios

    ratios = gang(n, member)[0]
    assert max(ratios.values()) <= 1.1, ratios


def test_ordered_labels_start_from_the_mean_of_all_rows_or_get_a_warning(gang):
    def member(group):
        import lightgbm

        random = np.random.default_rng(0)
        x, y = random.normal(size=(600, 2)), np.sort(random.gamma(2, size=600))
        weight, rows = np.linspace(1, 3, 600), np.split(np.arange(600), [50])[group.rank]

        def train(params, y, **fields):
            share = {name: value[rows] for name, value in fields.items()}
            dataset, params = lightgbm.Dataset(x[rows], y[rows], **share), PARAMS | params
            alone = lightgbm.train(params, lightgbm.Dataset(x, y, **fields), 1)
            return gangline.lightgbm.train(group, params, dataset, 1).predict(x), alone.predict(x)

        warnings = logged()
        for params, fields in [
            ({"objective": "l2"}, {}),
            ({"objective": "huber"}, {"weight": weight}),
            ({"reg_sqrt": True}, {}),
            ({"objective": "tweedie"}, {}),
            ({"boost_from_average": False}, {}),
            ({}, {"init_score": weight}),
        ]:
            ours, alone = train(params | {"num_leaves": 2}, y, **fields)
            np.testing.assert_allclose(ours, alone, rtol=1e-5, err_msg=str(params))
        train({"objective": "mae"}, random.permutation(y))
        assert not warnings
        train({"objective": "mae"}, y)
        return warnings

    [warning], others = gang(2, member)
    assert "'regression_l1'" in warning and "shuffle the rows" in warning and not others


@pytest.mark.parametrize("objective", ["cross_entropy", "cross_entropy_lambda", "custom"])
def test_members_that_each_have_one_class_do_as_well_as_training_alone(gang, objective):
    def squared_error(scores, dataset):
        return scores - dataset.get_label(), np.ones(len(scores))

    def member(group):
        import lightgbm
        from sklearn import datasets

        x, y = datasets.load_breast_cancer(return_X_y=True)
        params = PARAMS | {"objective": squared_error if objective == "custom" else objective}
        own = lightgbm.Dataset(x[y == group.rank], y[y == group.rank])
        alone = lightgbm.train(params, lightgbm.Dataset(x, y), 20)
        return rmse(gangline.lightgbm.train(group, params, own, 20), x, y) / rmse(alone, x, y)

    assert max(gang(2, member)) <= 1.1


def test_what_distributed_lightgbm_gets_wrong_is_turned_off_refused_or_warned_of(gang):
    def member(group):
        import lightgbm

        x, y = (part[mine(group, 4000)] for part in flagged_rows())

        def train(valid_sets=None, **params):
            warnings.clear()
            dataset = lightgbm.Dataset(x, y)
            booster = gangline.lightgbm.train(
                group, PARAMS | params, dataset, 3, valid_sets=valid_sets
            )
            return booster.predict(flagged_rows()[0]).tolist(), " ".join(warnings)

        warnings = logged()
        with pytest.raises(ValueError, match="crashes with interaction_constraints"):
            train(interaction_constraints=[[0], [1]])
        with pytest.raises(ValueError, match="valid_sets has no rows"):
            train([lightgbm.Dataset(x[:0], y[:0])])
        plain, quantized = train(), train(use_quantized_grad=True)
        assert plain == (quantized[0], "")
        forest = train(boosting="rf", bagging_fraction=0.5, bagging_freq=1)
        return quantized[1], train(tree_learner="voting")[1], forest[1]

    (quantized, voting, forest), others = gang(2, member)
    assert "turned off" in quantized and "shuffled" in voting and "random forest" in forest
    assert not any(others)


def test_a_file_with_only_a_header_has_no_rows(gang, tmp_path):
    def member(group):
        import lightgbm

        x, y = flagged_rows()
        rows, text = np.column_stack([y, x])[: 4000 * group.rank], tmp_path / f"{group.rank}.csv"
        np.savetxt(text, rows, delimiter=",", header="y,a,b", comments="", newline="\r\n")
        dataset, params = lightgbm.Dataset(text, params={"header": True}), {"learning_rate": 0.5}
        return rmse(gangline.lightgbm.train(group, PARAMS | params, dataset, 10), x, y)

    assert max(gang(2, member)) < 0.01


def flagged_rows():
    """A flag is set only in the last 1,000 of 4,000 rows, and decides the label."""
    x = np.random.default_rng(0).normal(size=(4000, 2))
    x[:, 0] = np.arange(4000) >= 3000
    return x, 10 * x[:, 0]


def test_a_value_that_only_one_member_has_gets_a_bin_in_every_kind_of_data(gang, tmp_path):
    def member(group):
        import lightgbm
        import pandas
        import pyarrow
        import scipy.sparse

        class Rows(lightgbm.Sequence):
            def __getitem__(self, index):
                return x[index]

            def __len__(self):
                return len(x)

        table = flagged_rows()
        x, y = (part[mine(group, 4000)] for part in table)
        text = tmp_path / f"{group.rank}.csv"
        np.savetxt(text, np.column_stack([y, x]), delimiter=",", header="y,a,b", comments="")
        nulls = pyarrow.array(x[:, 1], mask=x[:, 1] > 2)
        kinds = {
            "array": x,
            "integers": x.astype(int),
            "two dtypes": x.astype(np.float32 if group.rank else np.float64),
            "arrays": [x[:700], x[700:]],
            "sequence": Rows(),
            "csr": scipy.sparse.csr_matrix(x),
            "csc": scipy.sparse.csc_matrix(x),
            "sparse and dense": scipy.sparse.coo_matrix(x) if group.rank else x,
            "pandas": pandas.DataFrame(x, columns=["a", "b"]),
            "arrow": pyarrow.table({"a": x[:, 0] > 0, "b": nulls}),
        }
        datasets = {kind: lightgbm.Dataset(data, y) for kind, data in kinds.items()} | {
            "text": lightgbm.Dataset(text, params={"header": True}),
            "categorical": lightgbm.Dataset(x, y, categorical_feature=[0]),
            "subset": lightgbm.Dataset(x, y).subset(list(range(1, 2000))),
            "own reference": lightgbm.Dataset(x, y, lightgbm.Dataset(*table).construct()),
            "small sample": lightgbm.Dataset(x, y, params={"subsample_for_bin": 40}),
        }
        params, errors = PARAMS | {"learning_rate": 0.5}, {}
        for kind, dataset in datasets.items():
            errors[kind] = rmse(gangline.lightgbm.train(group, params, dataset, 10), *table)
        kept = lightgbm.Dataset(x, y, free_raw_data=False)
        gangline.lightgbm.train(group, params, kept, 1)
        again = gangline.lightgbm.train(group, params | {"max_bin": 7}, kept, 10)
        assert kept.feature_num_bin(1) == 7
        errors["binned again"] = rmse(again, *table)
        return errors, rmse(lightgbm.train(params, lightgbm.Dataset(*table), 10), *table)

    errors, alone = gang(2, member)[0]
    assert alone < 0.01
    assert errors == pytest.approx(dict.fromkeys(errors, alone), rel=0.1)


def test_pandas_categories_that_differ_between_members_are_merged(gang):
    def member(group):
        import lightgbm
        import pandas

        def frame(rows):
            return table.iloc[rows].astype({"town": "category", "zone": "category"})

        towns = np.repeat(list("dbfaec"), 200)
        table = pandas.DataFrame({"town": towns, "zone": np.arange(1200) // 100 * 7 % 12})
        table.loc[::50, "town"] = None
        y = np.array([ord(town) % 3 for town in towns]) + table["zone"].to_numpy() % 2
        rows, params = mine(group, 1200), PARAMS | {"min_data_per_group": 10}
        own = frame(rows)
        dataset = lightgbm.Dataset(own, y[rows])
        valid = lightgbm.Dataset(frame(rows), y[rows], reference=dataset)
        booster = gangline.lightgbm.train(group, params, dataset, 30, valid_sets=[valid])
        whole = frame(slice(None))
        alone = lightgbm.train(params, lightgbm.Dataset(whole, y), 30)
        assert booster.pandas_categorical == alone.pandas_categorical
        np.testing.assert_allclose(booster.predict(whole), alone.predict(whole), atol=1e-5)
        assert booster.best_score["valid_0"]["l2"] == pytest.approx(
            rmse(alone, whole, y) ** 2, 0.01
        )
        assert len(own["town"].cat.categories) == 2  # the caller's table is as it was

        for message, data in {
            "ordered column 'town'": own.assign(town=own["town"].cat.as_ordered()),
            "'zone' is not the same kind": own.astype({"zone": int}) if group.rank else own,
            "their order": own[["zone", "town"]] if group.rank else own,
            "from 1 to 3 columns": np.ones((400, 1 + group.rank)),
        }.items():
            with pytest.raises(gangline.GanglineError, match=message):
                gangline.lightgbm.train(group, params, lightgbm.Dataset(data, y[rows]), 2)

    gang(3, member)


def test_members_without_rows_get_the_model_that_the_others_would_train_without_them(gang):
    def member(group):
        import lightgbm
        import pandas

        def train(group, count, params):
            random = np.random.default_rng(count)
            x = pandas.DataFrame(random.normal(size=(count, 3)), columns=list("abc"))
            y = (2 + x["a"] + random.normal(size=count)).clip(0, 4).astype(int)
            queries = [count] if count else []
            dataset = lightgbm.Dataset(x, y, group=queries)
            valid = lightgbm.Dataset(x + random.normal(size=x.shape), y, group=queries)
            params = PARAMS | params | {"early_stopping_round": 2}
            booster = gangline.lightgbm.train(group, params, dataset, 50, valid_sets=[valid])
            scores = dict(booster.best_score["valid_0"])
            return booster.predict(np.eye(3) * 2).tolist(), booster.best_iteration, scores

        for counts in ([0, 300, 200], [0, 0, 300]):
            count = counts[group.rank]
            others = group.split(0 if count else None)
            for params in ({}, {"objective": "lambdarank"}, {"objective": "l1"}):
                expected = group.exchange(others and train(others, count, params))[-1]
                assert list(train(group, count, params)) == list(expected)
                assert 0 < expected[1] < 50 and len(set(expected[0])) > 1

        with pytest.raises(ValueError, match="no member has any rows"):
            train(group, 0, {})

        warnings = logged()
        x, y = (part[: 0 if group.rank == 1 else None] for part in flagged_rows())
        callbacks = [lightgbm.log_evaluation()]
        gangline.lightgbm.train(group, PARAMS, lightgbm.Dataset(x, y), 1, callbacks=callbacks)
        return warnings

    unused = "rank 1 has no rows to train on, so its callbacks and valid_sets are not used"
    assert gang(3, member) == [[], [unused], []]


def test_a_member_without_rows_outwaits_its_call_timeout_and_hears_of_a_failure(gang):
    def member(group):
        import lightgbm

        def slow_round(env):
            time.sleep(0.1)
            if env.iteration == 30:
                raise KeyError("on purpose")

        x, y = (part[: 4000 * group.rank] for part in flagged_rows())
        gangline.lightgbm.train(group, PARAMS, lightgbm.Dataset(x, y), 40, callbacks=[slow_round])

    error = gang.start(2, member, call_timeout=2.5)[0].outcome()
    assert (error.reason, error.rank) == ("raised", 1)
    assert "on purpose" in str(error)
