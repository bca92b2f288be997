"""Parses and formats sizes in bytes, such as "4K" and "16 MiB"."""

import re

_UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}) ?(?:([KMG])I?)?B?", text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size; write whole numbers such as 8, 4K or 16MiB")
    return int(match[1]) * _UNITS.get(match[2], 1)


def format_size(size: int) -> str:
    for letter, unit in _UNITS.items():
        if size >= unit and size % unit == 0:
            return f"{size // unit} {letter}iB"
    return f"{size} B"
