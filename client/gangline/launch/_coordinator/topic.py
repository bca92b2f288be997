"""The client of the coordinator's notes, by which a driver and its tasks talk while they run."""

import time
from typing import Generic, TypeVar

import msgspec

from gangline._control.routes import NotACoordinator, Refused, request
from gangline_coord.protocol.notes import NOTES_PATH, Notes

T = TypeVar("T")

_REQUEST_TIMEOUT = 5.0  # seconds
_RETRY_TIMEOUT = 10.0  # seconds for which a request is tried again
_RETRY_INTERVAL = 0.5


class Topic(Generic[T]):
    """An ordered stream of notes of the type `kind`. Each reader gets each note once.

    A post whose answer was lost is sent again, so a note may be in the stream twice. Both methods
    raise `OSError`, with a whole sentence, if the coordinator stays out of reach or has restarted.
    """

    def __init__(self, address: str, token: str | None, name: str, kind: type[T]) -> None:
        self._address, self._token = address, token
        self._name, self._kind = name, kind
        self._position = 0
        self._coordinator: str | None = None

    def post(self, note: T) -> None:
        self._request(msgspec.json.encode(note).decode())

    def read(self) -> list[T]:
        """Returns the notes that have come since the last call."""
        notes = self._request(None)
        assert notes is not None
        if self._coordinator not in (None, notes.coordinator):
            raise OSError(f"the coordinator at {self._address} has restarted")
        self._coordinator, self._position = notes.coordinator, notes.position
        return [msgspec.json.decode(text, type=self._kind) for text in notes.texts]

    def _request(self, body: str | None) -> Notes | None:
        deadline = time.monotonic() + _RETRY_TIMEOUT
        while True:
            try:
                return request(
                    self._address,
                    self._token,
                    NOTES_PATH,
                    Notes,
                    timeout=_REQUEST_TIMEOUT,
                    body=body,
                    topic=self._name,
                    after=self._position,
                )
            except NotACoordinator:
                raise OSError(
                    f"the coordinator at {self._address} passes no notes between a driver and its "
                    "tasks; run it from the same release of Gangline as the driver"
                ) from None
            except OSError as error:
                if isinstance(error, Refused) or time.monotonic() >= deadline:
                    why = error.strerror or error
                    raise OSError(
                        f"cannot reach the coordinator at {self._address}: {why}"
                    ) from None
            time.sleep(_RETRY_INTERVAL)
