"""A draft as a commented pipeline file. Whatever a name or a label holds, it reads back as itself."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from dmlx.errors import without_credentials
from dmlx.pipeline.advice.draft import Draft, Offer

CREDENTIALS_NOTE = (
    "The path's credentials were left out of the file. Put them in the environment, as with AWS_ACCESS_KEY_ID, or "
    "give the whole URL with --set data.path=URL."
)

_WIDTH = 80
_MAX_KEY_LENGTH = 1000  # YAML wants a mark before a key of more than 1,024 characters
_PLAIN = re.compile(r"(?!(?i:null|true|false|yes|no|on|off|y|n)$)[A-Za-z/][\w./-]*", re.ASCII)
_MAX_CLASSES_LISTED = 10
_MODEL_COMMENTS = {
    "linear": "A baseline, whose coefficients can be read.",
    "forest": "Good with little tuning. A larger min_samples_leaf makes it smaller.",
    "boosting": "Often the best. It chooses its own rounds. With n_estimators: 100 it is quicker.",
}


def draft_text(draft: Draft, name: str, path: str, reading: dict[str, Any] | None = None) -> str:
    """Return the text of the pipeline file called `name`. Its data is at `path`, with the further keys `reading`."""
    lines = [
        "# Written by dmlx init.",
        "# `dmlx check FILE` shows what this will do, and `dmlx run FILE` does it.",
        f"name: {_yaml(name)}",
        "seed: 0",
        "",
        "data:",
        *(comment_lines(2, CREDENTIALS_NOTE) if without_credentials(path) != path else ()),
        f"  path: {_yaml(without_credentials(path))}",
        *(f"  {key}: {_yaml(value)}" for key, value in (reading or {}).items() if value is not None),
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
        *comment_lines(0, "To see which features the forest relies on, and whether more rows would help:"),
        "# diagnostics:",
        "#   forest: {permutation_importance: true, learning_curve: true}",
    ]
    return "\n".join(lines) + "\n"


def _rows(draft: Draft) -> Iterator[str]:
    if draft.filter:
        yield from comment_lines(2, f"Leaves out the rows that have no target: {draft.n_unlabelled:,} at present.")
        yield f"  filter: {_yaml(draft.filter)}"
    undecided = [concern for concern in draft.survey.concerns if concern.alternatives]
    if not draft.derives and not undecided:
        return
    yield from comment_lines(2, "Each model saves the derives that it needs, so it scores rows like the stored ones.")
    yield "  derive:" if draft.derives else "  # derive:"
    reasons = {concern.column: concern.reason for concern in draft.derived}
    for column, expression in draft.derives.items():
        yield from comment_lines(4, reasons.get(column, "The target holds numbers as text."))
        yield from (f"    {line}" for line in _entry(column, expression))
    for concern in undecided:
        also = " Then take the column out of drop." if concern.drop else ""
        yield from comment_lines(4, f"{concern.column!r}: {concern.reason} To read it, uncomment one derive.{also}")
        for meaning, expression in concern.alternatives:
            *start, end = (f"    # {line}" for line in _entry(concern.column, expression))
            yield from (*start, f"{end} # {meaning}")


def _entry(column: str, expression: str) -> list[str]:
    key = _yaml(column)
    return [f"{key}: {_yaml(expression)}"] if len(key) < _MAX_KEY_LENGTH else [f"? {key}", f": {_yaml(expression)}"]


def _target(draft: Draft) -> Iterator[str]:
    n_rows = draft.survey.n_rows
    classes = draft.target.classes
    if classes is None:
        yield from comment_lines(2, f"An amount, in {n_rows:,} rows, so this is a regression.")
    else:
        pairs = zip(classes.weight / n_rows, classes.values.to_pylist(), strict=True)
        shares = sorted(pairs, key=lambda pair: -pair[0])
        listed = ", ".join(f"{label!r} {100 * share:.3g}%" for share, label in shares[:_MAX_CLASSES_LISTED])
        more = ", ..." if len(shares) > _MAX_CLASSES_LISTED else "."
        yield from comment_lines(2, f"{len(shares):,} classes in {n_rows:,} rows: {listed}{more}")
    yield f"  target: {_yaml(draft.target.name)}"
    if draft.pos_label is not None:
        yield f"  pos_label: {_yaml(draft.pos_label)} # the rarer class, for precision and recall"


def _features(draft: Draft) -> Iterator[str]:
    yield from comment_lines(
        2,
        f"The features are all columns but the target and these: {len(draft.features):,} at present. Also drop any "
        "that will not be known when you predict.",
    )
    yield "  drop:" if draft.dropped else "  drop: []"
    for concern in draft.dropped:
        yield from comment_lines(4, concern.reason)
        yield f"    - {_yaml(concern.column)}"
    for concern in draft.tolerated:
        yield from comment_lines(2, f"{concern.column!r} stays as it is. {concern.reason}")
    yield from _offer(draft.offers.categorical, "categorical: [COLUMN] # numbers that are codes, such as a postcode")
    yield from _offer(draft.offers.groups, "groups: COLUMN # keeps rows that belong together in one fold")


def _offer(offer: Offer | None, otherwise: str) -> Iterator[str]:
    if offer is None:
        yield f"  # {otherwise}"
    else:
        yield from comment_lines(2, offer.reason)
        yield f"  # {offer.key.rpartition('.')[2]}: {_yaml(offer.value)}"


def _models(draft: Draft) -> Iterator[str]:
    for name, parameters in draft.models.items():
        yield from comment_lines(2, _MODEL_COMMENTS[name])
        yield f"  {name}:"
        for key, value in parameters.items():
            yield f"    {key}: {_yaml(value)}"


def _evaluate(draft: Draft) -> Iterator[str]:
    if draft.rarest < 5:
        yield from comment_lines(2, f"The rarest class has only {draft.rarest} of the rows, which limits the folds.")
    yield f"  cv: {_yaml(draft.cv)}"
    yield from _offer(draft.offers.time, "cv: {type: TimeSeriesSplit, column: COLUMN} # to predict the future")
    yield from comment_lines(2, "The first metric ranks the models.")
    yield f"  metrics: {_yaml(draft.metrics)}"


def comment_lines(indent: int, text: str) -> list[str]:
    margin = " " * indent + "# "
    return textwrap.wrap(_escaped(text), _WIDTH, initial_indent=margin, subsequent_indent=margin)


def _yaml(value: Any) -> str:
    """Return a value as YAML on one line, with quotes wherever YAML would misread it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(item)}" for key, item in value.items()) + "}"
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
    """Escape unprintable characters as Python does, which YAML reads in the same way."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
