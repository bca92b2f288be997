"""Fetches a coordinator's status, for the runners and for PyTorch's coordinator daemon."""

from gangline._control.routes import request
from gangline_coord.protocol.status import STATUS_PATH, Status


def fetch_status(
    address: str, token: str | None, group: str | None = None, *, timeout: float
) -> Status:
    """Returns the status of one group, or of all. A folder in which no job runs has no groups.

    Raises `ValueError` for a malformed address. Every other failure is an `OSError`.
    """
    return request(address, token, STATUS_PATH, Status, timeout=timeout, group=group) or Status([])
