"""A draft as a commented pipeline file. Whatever a name or a label holds, it reads back as itself."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from dmlx.pipeline.drafting import Draft

_WIDTH = 80
_LONGEST_KEY = 1000  # YAML wants a mark before a key of more than 1,024 characters
_PLAIN = re.compile(r"(?!(?i:null|true|false|yes|no|on|off|y|n)$)[A-Za-z/][\w./-]*", re.ASCII)
_MOST_CLASSES_LISTED = 10
_MODEL_COMMENTS = {
    "linear": "A baseline, whose coefficients can be read.",
    "forest": "Good with little tuning. A larger min_samples_leaf makes it smaller.",
    "boosting": "Often the best. More rounds at a lower rate tend to help.",
}


def draft_text(draft: Draft, name: str, path: str) -> str:
    lines = [
        "# Written by dmlx init.",
        "# `dmlx check FILE` shows what this will do, and `dmlx run FILE` does it.",
        f"name: {_yaml(name)}",
        "seed: 0",
        "",
        "data:",
        f"  path: {_yaml(path)}",
        *_rows(draft),
        *_target(draft),
        *_features(draft),
        "",
        "models:",
        *_models(draft),
        "",
        "evaluate:",
        *_evaluate(draft),
        "",
        *_comment(0, "To see which features the forest relies on, and whether more rows would help:"),
        "# diagnostics:",
        "#   forest: {permutation_importance: true, learning_curve: true}",
    ]
    return "\n".join(lines) + "\n"


def _rows(draft: Draft) -> Iterator[str]:
    if draft.filter:
        yield from _comment(2, f"Leaves out the rows that have no target: {draft.n_unlabelled:,} at present.")
        yield f"  filter: {_yaml(draft.filter)}"
    if draft.casts:
        yield from _comment(
            2,
            "These hold numbers as text, which a model would take for categories. Text that is no number becomes "
            "missing. To score a table like this one, give `dmlx predict` this file as --pipeline.",
        )
        yield "  derive:"
    for column, expression in draft.casts.items():
        key = _yaml(column)
        yield (f"    {key}: " if len(key) < _LONGEST_KEY else f"    ? {key}\n    : ") + _yaml(expression)


def _target(draft: Draft) -> Iterator[str]:
    n_rows = draft.survey.n_rows
    if (classes := draft.target.classes) is None:
        yield from _comment(2, f"An amount, in {n_rows:,} rows, so this is a regression.")
    else:
        shares = sorted(
            zip(classes.weight / n_rows, classes.values.to_pylist(), strict=True), key=lambda pair: -pair[0]
        )
        listed = ", ".join(f"{label!r} {100 * share:.3g}%" for share, label in shares[:_MOST_CLASSES_LISTED])
        more = ", ..." if len(shares) > _MOST_CLASSES_LISTED else "."
        yield from _comment(2, f"{len(shares):,} classes in {n_rows:,} rows: {listed}{more}")
    yield f"  target: {_yaml(draft.target.name)}"
    if draft.pos_label is not None:
        yield f"  pos_label: {_yaml(draft.pos_label)} # the rarer class, for precision and recall"


def _features(draft: Draft) -> Iterator[str]:
    yield from _comment(
        2,
        f"The features are all columns but the target and these: {len(draft.features):,} at present. Also drop any "
        "that will not be known when you predict.",
    )
    yield "  drop:" if draft.dropped else "  drop: []"
    for concern in draft.dropped:
        yield from _comment(4, concern.reason)
        yield f"    - {_yaml(concern.column)}"
    for concern in draft.tolerated:
        yield from _comment(2, f"{concern.column!r} stays, as categories. {concern.reason}")
    yield "  # categorical: [COLUMN] # numbers that are codes, such as a postcode"
    yield "  # groups: COLUMN # keeps rows that belong together in one fold"


def _models(draft: Draft) -> Iterator[str]:
    for name, parameters in draft.models.items():
        yield from _comment(2, _MODEL_COMMENTS[name])
        yield f"  {name}:"
        yield from (f"    {key}: {_yaml(value)}" for key, value in parameters.items())


def _evaluate(draft: Draft) -> Iterator[str]:
    if draft.rarest < 5:
        yield from _comment(2, f"The rarest class has only {draft.rarest} of the rows, which limits the folds.")
    yield f"  cv: {_yaml(draft.cv)}"
    yield "  # cv: {type: TimeSeriesSplit, column: COLUMN} # to predict the future"
    yield from _comment(2, "The first metric ranks the models.")
    yield f"  metrics: {_yaml(draft.metrics)}"


def _comment(indent: int, text: str) -> list[str]:
    margin = " " * indent + "# "
    return textwrap.wrap(_escaped(text), _WIDTH, initial_indent=margin, subsequent_indent=margin)


def _yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if _PLAIN.fullmatch(value):
        return value
    if value.isprintable():
        return "'{}'".format(value.replace("'", "''"))
    return '"{}"'.format(_escaped(value.replace("\\", "\\\\").replace('"', '\\"')))


def _escaped(text: str) -> str:
    """Python's escapes are YAML's too."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
