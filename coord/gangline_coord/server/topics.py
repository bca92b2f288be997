"""Keeps the notes of `/v1/notes` in bounded memory.

A topic that is full loses its oldest notes. When all topics together are too large or too many,
those that were last used longest ago are dropped whole. Positions count all the notes that this
coordinator has taken, so a reader's position stays valid when its topic is dropped and comes back.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import takewhile

MAX_TOPIC = 8 << 20  # characters in one topic
MAX_TOTAL = 64 << 20  # characters in all of them
MAX_TOPICS = 16384
_OVERHEAD = 128  # counted for each note, so that empty ones are bounded too


@dataclass
class _Topic:
    notes: deque[tuple[int, str]] = field(default_factory=deque)  # with their positions
    size: int = 0


class Topics:
    def __init__(self) -> None:
        self._topics: OrderedDict[str, _Topic] = OrderedDict()  # the last one used comes last
        self._size = 0
        self.position = 0  # of the latest note

    def append(self, name: str, text: str) -> None:
        topic = self._topics.setdefault(name, _Topic())
        self._topics.move_to_end(name)
        self.position += 1
        topic.notes.append((self.position, text))
        self._size -= topic.size
        topic.size += len(text) + _OVERHEAD
        while topic.size > MAX_TOPIC:
            topic.size -= len(topic.notes.popleft()[1]) + _OVERHEAD
        self._size += topic.size
        while self._size > MAX_TOTAL or len(self._topics) > MAX_TOPICS:
            self._size -= self._topics.popitem(last=False)[1].size

    def read(self, name: str, after: int) -> list[str]:
        if name not in self._topics:
            return []
        self._topics.move_to_end(name)
        unread = takewhile(lambda note: note[0] > after, reversed(self._topics[name].notes))
        return [text for _, text in unread][::-1]
