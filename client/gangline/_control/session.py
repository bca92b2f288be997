"""Opens the kind of session that a member's settings call for."""

from gangline._control.session_base import Session
from gangline._control.settings import Settings
from gangline._control.solo import Solo

__all__ = ["Session", "open_session"]


def open_session(settings: Settings) -> Session:
    """Returns a session that has not joined yet. Without an address, it is a group of one."""
    if settings.address is None:
        return Solo(settings)
    from gangline._control.remote import Remote  # aiohttp is slow to load

    return Remote(settings)
