"""Makes text that came from a member safe to show in a terminal or a log."""


def printable(text: str) -> str:
    """Spells out line breaks, escape sequences and other characters that are not plain text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
