"""Spares each member of a test the seconds that a large library takes to import."""

from contextlib import contextmanager
from multiprocessing.forkserver import _forkserver


@contextmanager
def preloaded(*modules):
    """Inside this block, members are forked from a server that has imported `modules` too."""
    usual = _forkserver._preload_modules
    _restart([*usual, *modules])
    try:
        yield
    finally:
        _restart(usual)


def _restart(modules):
    _forkserver._stop()
    _forkserver.set_forkserver_preload(modules)
