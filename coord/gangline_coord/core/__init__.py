"""The coordinator's logic: a state machine with no I/O, no clock and no randomness of its own."""

from .coordinator import Coordinator
from .world import Close, Effect, Note, Send

__all__ = ["Close", "Coordinator", "Effect", "Note", "Send"]
