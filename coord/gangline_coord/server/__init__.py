"""The coordinator on a TCP port: WebSockets for members, HTTP for people and probes."""

from .app import serve

__all__ = ["serve"]
