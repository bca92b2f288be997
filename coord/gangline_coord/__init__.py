"""The Gangline coordinator."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .server import serve

__all__ = ["serve"]


def __getattr__(name: str) -> object:
    # Every member imports `protocol`, and none should pay for the server.
    if name == "serve":
        from .server import serve

        return serve
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
