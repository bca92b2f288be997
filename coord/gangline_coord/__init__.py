"""The Gangline coordinator."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .server import serve

__all__ = ["serve"]


def __getattr__(name: str) -> object:
    # Every member imports `protocol` from this package, so the server is loaded only on demand.
    if name == "serve":
        from .server import serve

        return serve
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
