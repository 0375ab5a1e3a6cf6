"""Matching columns of scores to classes by name: ``proba_<label>``, as `dmlx.predict` writes them."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce
from typing import Any

import pyarrow as pa

from dmlx.data.identity import array_of, codes_in, exactly_as, family_of, label_texts, union
from dmlx.errors import DmlxError

_NAME = re.compile(r"_*proba_(.*)", re.DOTALL)  # a name that is taken gets leading underscores
_NUMBER = re.compile(r"-?\d{1,76}(\.\d{1,76})?")
_BOOLEANS = {"False": 0, "false": 0, "True": 1, "true": 1}


def match_columns(names: Sequence[Any], classes: pa.Array) -> tuple[pa.Array, list[int] | None]:
    """Return the classes, and the position among them of the class that each column of scores is about.

    The classes gain those that have a column but no row. The positions are None if the `names` do not tell them.
    """
    known = {text: at for at, text in enumerate(label_texts(classes))}
    labels = [_label_in(name, classes, known) for name in names]
    named = [label for label in labels if label is not None]
    if len(named) == len(names):
        extended = reduce(union, named, classes)
        positions = [int(codes_in(label, extended)[0]) for label in named]
        if len(set(positions)) == len(names) and len(extended) == max(2, len(names)):
            return extended, positions
    for at, (name, label) in enumerate(zip(names, labels, strict=True)):
        if len(names) > 1 and label is not None and codes_in(label, classes)[0] not in (-1, at):
            raise DmlxError(
                f"The column {name!r} names a class, but the columns of scores do not match the {len(classes):,} "
                "classes one to one. Give one column for each class, all called proba_<class> or all in sorted order."
            )
    return classes, None


def _label_in(name: Any, classes: pa.Array, known: dict[str, int]) -> pa.Array | None:
    """Return the label that a column's name holds, as an array of one value in the type of `classes`."""
    if not isinstance(name, str) or not (match := _NAME.fullmatch(name)):
        return None
    text = match[1]
    if text in known:
        return classes.slice(known[text], 1)
    value = text
    if family_of(classes.type) == "numbers":
        # The model may have learnt 1.0 or True where these labels are 1.
        value = Decimal(text) if _NUMBER.fullmatch(text) else _BOOLEANS.get(text, text)
    label = exactly_as(array_of([value]), classes.type)
    return None if label.null_count else label
