"""Users' text, made safe to show in a terminal or on a page."""

import unicodedata

_JOINERS = "\u200c\u200d"  # part of the spelling in Persian, and of emoji


def printable(text: str) -> str:
    """Return `text` with escapes such as ``\\x1b`` for control characters and those that change its direction."""
    if text.isprintable():
        return text
    return "".join(c if _is_harmless(c) else c.encode("unicode_escape").decode() for c in text)


def _is_harmless(character: str) -> bool:
    return character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs"
