"""The log of a coordinator that runs as a program. An event is one line, whatever it quotes."""

import json
import logging
from datetime import UTC, datetime

from ..protocol.text import printable


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        event, group = getattr(record, "event", None), getattr(record, "group", None)
        if record.exc_info:
            message += "\n" + self.formatException(record.exc_info)
        if self._as_json:
            fields = {"time": time, "level": level, "event": event, "group": group}
            return json.dumps(fields | {"message": message})
        topic = " ".join(filter(None, [group and f"group {group!r}", event]))
        return printable(f"{time} {level} {topic + ': ' if topic else ''}{message}")


def configure(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(level=level.upper(), handlers=[handler])
