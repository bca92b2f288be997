"""`State`, the values that an elastic job keeps from one generation to the next."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from gangline.elastic._snapshot import Originals, Snapshot, skeleton_of


class State(MutableMapping[str, Any]):
    """Named values that are the same on every member, and that a failure rolls back to a commit.

    They may be whatever `exchange` carries, arrays of numpy, cupy and torch, and objects with
    `state_dict` and `load_state_dict`. Those objects, and the arrays that are in the state when
    `run` is called, are restored in place. Every other value is replaced by a copy.
    """

    def __init__(self, **values: Any) -> None:
        self._values = values
        self._originals = Originals(values)
        self._snapshot = Snapshot()
        self._on_commit: Callable[[], None] | None = None  # set by `run`
        skeleton_of(values, self._originals)  # refuses a bad value now, and not at the first commit

    def commit(self) -> None:
        """Saves the values as the point to roll back to. All members commit at the same points."""
        self._save()
        if self._on_commit:
            self._on_commit()

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise TypeError(f"the keys of a State are strings, not {key!r}")
        self._values[key] = value

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"an attribute would not be committed; use state[{name!r}]")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<State of {', '.join(self._values) or 'nothing'}>"

    def _begin(self, on_commit: Callable[[], None]) -> None:
        if self._on_commit:
            raise ValueError("this State is in use by another elastic.run()")
        self._originals = Originals(self._values)
        self._save()
        self._on_commit = on_commit

    def _end(self) -> None:
        self._on_commit = None
        self._snapshot = Snapshot()

    def _save(self) -> None:
        self._snapshot.take(self._values, self._originals)

    def _roll_back(self) -> None:
        self._values = self._snapshot.restore(self._originals)
