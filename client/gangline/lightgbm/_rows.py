"""Counts and picks the rows of each kind of data that a `lightgbm.Dataset` can hold."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse
from lightgbm.basic import _data_from_pandas
from lightgbm.compat import pd_DataFrame

from gangline.lightgbm._params import is_set

Indices = np.ndarray[Any, np.dtype[np.int64]]


def is_empty(dataset: "lightgbm.Dataset", params: Mapping[str, Any]) -> bool:
    """Whether a Dataset is known to have no rows."""
    if dataset.used_indices is not None:
        return len(dataset.used_indices) == 0
    data = dataset.data
    if isinstance(data, str | Path):
        if not os.path.isfile(data):
            return False
        headers = int(is_set({**(dataset.params or {}), **params}, "header"))
        with open(data, "rb") as lines:
            return not any(line.strip() for line in itertools.islice(lines, headers, None))
    return getattr(data, "shape", ())[:1] == (0,) or count_rows(data) == 0


def count_rows(data: Any) -> int | None:
    """Returns the number of rows of a table in memory, or None if `data` is no such table."""
    if isinstance(data, lightgbm.Sequence):
        return len(data)
    if isinstance(data, list):
        if not all(isinstance(part, np.ndarray | lightgbm.Sequence) for part in data):
            return None
        counts = [count_rows(part) for part in data]
        return None if None in counts else sum(filter(None, counts))
    shape: tuple[int, ...] = getattr(data, "shape", ())
    return int(shape[0]) if len(shape) == 2 else None


def is_pandas(data: Any) -> bool:
    return isinstance(data, pd_DataFrame)


def column_names(data: Any) -> list[str] | None:
    names = getattr(data, "column_names", None) or getattr(data, "columns", None)
    return None if names is None else [str(name) for name in names]


def category_columns(data: Any) -> list[tuple[Any, Any]]:
    """Returns the label and the dtype of each pandas `category` column."""
    if not is_pandas(data):
        return []
    return [(label, dtype) for label, dtype in data.dtypes.items() if dtype.name == "category"]


def take_rows(data: Any, indices: Indices, categories: list[list[Any]]) -> Any:
    """Returns some rows as a numpy array or a CSR matrix, with the values that LightGBM would read.

    `indices` is sorted, and not empty. `categories` gives the codes of pandas' categories.
    """
    if isinstance(data, list):
        parts, start = [], 0
        for part in data:
            inside = indices[(start <= indices) & (indices < start + len(part))] - start
            start += len(part)
            if len(inside):
                parts.append(take_rows(part, inside, categories))
        return np.concatenate(parts)
    if is_pandas(data):
        return _floats(_data_from_pandas(data.iloc[indices], "auto", "auto", categories)[0])
    if isinstance(data, np.ndarray):
        return _floats(np.asarray(data[indices]))
    if isinstance(data, lightgbm.Sequence):
        return _floats(np.array([data[index] for index in indices.tolist()]))
    if scipy.sparse.issparse(data):
        by_rows = data if data.format in ("csr", "csc") else data.tocsr()
        return scipy.sparse.csr_matrix(by_rows[indices])
    if hasattr(data, "column_names"):  # an Arrow table, whose nulls become NaN
        columns = data.take(indices).columns
        return np.column_stack([np.asarray(column).astype(np.float64) for column in columns])
    return np.asarray(data[indices]).astype(np.float64)  # as of Polars


def _floats(rows: Any) -> Any:
    return rows if rows.dtype in (np.float32, np.float64) else rows.astype(np.float32)
