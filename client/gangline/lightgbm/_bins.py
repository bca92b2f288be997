"""Makes LightGBM's bins from a sample of every member's rows.

Left to itself, LightGBM has one member choose each feature's bins, from that member's rows alone.
If the rows are ordered, values that only other members have then fall into one bin, and the model
cannot tell them apart. So the members gather one sample, to which each gives in proportion to its
rows. A Dataset is constructed from that, and is the `reference` from which the real one takes its
bins.
"""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import lightgbm
import numpy as np
import scipy.sparse

from gangline import GanglineError, Group
from gangline.lightgbm import _rows
from gangline.lightgbm._params import is_set, param, without

_BINARY_FILE = b"______LightGBM_Binary_File_Token______"  # how a file of `save_binary` begins


class _Share(NamedTuple):
    """What each member tells the others about its rows."""

    kind: Literal["table", "text", "other"]  # "other" has its bins already, or cannot be sampled
    rows: int = 0
    names: list[str] | None = None  # of the columns
    categories: list[tuple[str, bool, list[Any]]] = []  # each column's name, `ordered`, and values


@contextlib.contextmanager
def common_bins(
    group: Group, dataset: "lightgbm.Dataset", params: dict[str, Any]
) -> Iterator[None]:
    """Makes `dataset` use bins from all members' rows, if it is constructed within the block."""
    if callable(param(params, "objective")):  # as `lightgbm.train` does, before a Dataset sees it
        params = without(params, "objective") | {"objective": "none"}
    if dataset.reference is None:
        dataset._update_params(params)  # which drops any bins that were made with other params
    source = dataset  # the end of its chain of references, whose own params decide the bins
    while isinstance(source.reference, lightgbm.Dataset) and source._handle is None:
        source = source.reference
    if group.size == 1 or (sample := _sample(group, source)) is None:
        yield
        return
    source.reference = sample
    try:
        yield
    finally:
        source.reference = None


def _sample(group: Group, dataset: "lightgbm.Dataset") -> "lightgbm.Dataset | None":
    """Returns the constructed sample, or None if some member's rows cannot be sampled."""
    params = dataset.params or {}
    shares = [_Share(*each) for each in _exchange_json(group, _describe(dataset, params))]
    if {share.kind for share in shares} not in ({"table"}, {"text"}):
        return None

    counts = np.array([share.rows for share in shares])
    total = int(counts.sum())
    size = min(total, min(group.exchange(int(param(params, "bin_construct_sample_cnt", 200_000)))))
    # Each member gives at least one row, from which the others learn the shape of its table.
    quota = max(1, int(counts[group.rank]) * size // total)
    seed = int(param(params, "data_random_seed", param(params, "seed", 1))) % 2**32
    random = np.random.default_rng([seed, group.rank])
    indices = np.sort(random.choice(counts[group.rank], quota, replace=False))

    # LightGBM drops a feature that cannot fill two leaves, which are smaller in a sample.
    leaf = int(param(params, "min_data_in_leaf", 20)) * size // total
    params = without(params, "min_data_in_leaf") | {"min_data_in_leaf": leaf}
    if shares[0].kind == "text":
        return _sample_text(group, dataset, indices, params)
    return _sample_table(group, dataset, indices, params, shares)


def _describe(dataset: "lightgbm.Dataset", params: dict[str, Any]) -> _Share:
    data = dataset.data
    if dataset._handle is not None:
        return _Share("other")
    if isinstance(data, str | Path):
        # Without `pre_partition`, LightGBM deals one file's rows out at random, which serves too.
        if not (is_set(params, "pre_partition") and os.path.isfile(data)):
            return _Share("other")
        with open(data, "rb") as file:
            if file.read(len(_BINARY_FILE)) == _BINARY_FILE:
                return _Share("other")
        rows = sum(1 for _ in _lines(data)) - is_set(params, "header")
        return _Share("text", rows) if rows > 0 else _Share("other")
    if not (count := _rows.count_rows(data)):
        return _Share("other")
    categories = [
        (str(label), bool(dtype.ordered), dtype.categories.tolist())
        for label, dtype in _rows.category_columns(data)
    ]
    return _Share("table", count, _rows.column_names(data), categories)


def _exchange_json(group: Group, value: object) -> list[Any]:
    """Like `exchange`, for values of any size. LightGBM keeps pandas' categories as JSON too."""
    text = json.dumps(value, default=_plain).encode() + b"\n"
    return [json.loads(line) for line in _gather_bytes(group, text).splitlines()]


def _plain(value: object) -> Any:
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise TypeError(f"LightGBM needs categories that are strings or numbers, not {value!r}")


def _gather_bytes(group: Group, mine: bytes) -> bytes:
    return bytes(group.all_gather(np.frombuffer(mine, np.uint8)).data)


def _lines(path: str | Path) -> Iterator[bytes]:
    with open(path, encoding="latin-1") as file:  # as text, so that every kind of line end counts
        yield from (line.rstrip("\n").encode("latin-1") + b"\n" for line in file if line != "\n")


def _sample_text(
    group: Group, dataset: "lightgbm.Dataset", indices: _rows.Indices, params: dict[str, Any]
) -> "lightgbm.Dataset":
    """Gathers lines into a file, which LightGBM then parses as it does the members' own."""
    lines, wanted = _lines(dataset.data), set(indices.tolist())
    header = next(lines) if is_set(params, "header") else b""
    mine = b"".join(line for index, line in enumerate(lines) if index in wanted)
    with tempfile.NamedTemporaryFile(prefix="gangline-sample-") as file:
        file.write(header + _gather_bytes(group, mine))
        file.flush()
        columns = dataset.feature_name, dataset.categorical_feature
        return _construct(file.name, None, *columns, params)


def _sample_table(
    group: Group,
    dataset: "lightgbm.Dataset",
    indices: _rows.Indices,
    params: dict[str, Any],
    shares: list[_Share],
) -> "lightgbm.Dataset":
    categories = _merge_categories(shares)
    rows = _gather_rows(group, _rows.take_rows(dataset.data, indices, categories))
    names, categorical = dataset.feature_name, dataset.categorical_feature
    if names == "auto":
        names = shares[group.rank].names or "auto"
    if categorical == "auto" and categories:
        columns = _rows.category_columns(dataset.data)
        categorical = [label for label, dtype in columns if not dtype.ordered]
    sample = _construct(rows, np.zeros(rows.shape[0]), names, categorical, params)
    if _rows.is_pandas(dataset.data):
        sample.pandas_categorical = categories
    return sample


def _construct(
    data: Any, label: Any, names: Any, categorical: Any, params: dict[str, Any]
) -> "lightgbm.Dataset":
    """Every member has the same sample, and LightGBM shares the work on its features among them."""
    return lightgbm.Dataset(
        data, label, feature_name=names, categorical_feature=categorical, params=params
    ).construct()


def _gather_rows(group: Group, mine: Any) -> Any:
    """Joins the members' rows. The result is sparse if any member's rows are."""
    forms = group.exchange([scipy.sparse.issparse(mine), mine.dtype.name, mine.shape[1]])
    sparse, dtypes, widths = zip(*forms, strict=True)
    dtype = np.float32 if set(dtypes) == {"float32"} else np.float64
    # A sparse matrix may lack the last columns, if its member has no value in them.
    if any(width < max(widths) and not is_sparse for is_sparse, _, width in forms):
        raise GanglineError(
            f"the members have from {min(widths)} to {max(widths)} columns; all need the same"
        )
    if not any(sparse):
        return group.all_gather(np.ascontiguousarray(mine, dtype))
    mine = scipy.sparse.csr_matrix(mine)
    values = group.all_gather(mine.data.astype(dtype))
    columns = group.all_gather(mine.indices.astype(np.int32))
    lengths = group.all_gather(np.diff(mine.indptr).astype(np.int64))
    starts = np.concatenate([[0], np.cumsum(lengths)])
    return scipy.sparse.csr_matrix((values, columns, starts), (len(lengths), max(widths)))


def _merge_categories(shares: list[_Share]) -> list[list[Any]]:
    """Returns the values of each pandas `category` column, in the order of their common codes."""
    kinds = [{(name, ordered) for name, ordered, _ in share.categories} for share in shares]
    if odd := set.union(*kinds) - set.intersection(*kinds):
        raise GanglineError(
            f"the column {min(odd)[0]!r} is not the same kind of pandas category on all members; "
            "give it the same CategoricalDtype on each"
        )
    if any(kinds) and any(share.names != shares[0].names for share in shares):
        raise GanglineError("the members' columns differ in their names or their order")
    merged = []
    for column in zip(*(share.categories for share in shares), strict=True):
        name, ordered, _ = column[0]
        lists = [values for _, _, values in column]
        longest = max(lists, key=len)
        if all(_is_subsequence(values, longest) for values in lists):
            merged.append(longest)
        elif ordered:
            raise GanglineError(
                f"the members' categories of the ordered column {name!r} differ, so their order "
                "is not known; give it the same CategoricalDtype on each"
            )
        else:
            # Sorted, as pandas would have them if one table held all the rows.
            values = set(itertools.chain(*lists))
            merged.append(sorted(values, key=lambda value: (isinstance(value, str), value)))
    return merged


def _is_subsequence(part: list[Any], whole: list[Any]) -> bool:
    rest = iter(whole)
    return all(value in rest for value in part)
