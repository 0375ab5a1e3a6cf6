"""Users' names and values as labels: on one line, with nothing in them that a terminal or a parser would act on."""

import unicodedata

from dmlx.text import printable


def width_of(text: str) -> int:
    """In narrow characters. Chinese, Japanese and Korean ones take two."""
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def shortened(text: str, most: int) -> str:
    """At most `most` wide. The middle goes, since long names often differ only at one end."""
    text = printable(text)
    if width_of(text) <= most:
        return text
    cuts = (f"{text[: n - n // 3]}…{text[len(text) - n // 3 :]}" for n in range(min(most, len(text)) - 1, 0, -1))
    return next(cut for cut in cuts if width_of(cut) <= most)
