"""Which of the user's columns each of a model's features is made from.

Features that are made from the same columns, such as the parts of one date, count as one player in the Shapley value.
A player that is made from several columns is shared equally among them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dmlx.data.embeddings import embeddings_among
from dmlx.models.preprocessing.base import Transformer
from dmlx.models.preprocessing.derive import Derive

Origin = tuple[int, ...]  # ascending positions among the user's columns


def whole_column(name: str) -> str:
    """Return ``e`` for an embedding's element ``e[3]``, and otherwise the name itself."""
    return next(iter(embeddings_among([name])), name)


@dataclass(frozen=True)
class Origins:
    """The origin of each column of the rows that reach some part of a model."""

    columns: list[str]  # the user's
    by_name: dict[str, Origin]

    @classmethod
    def of_inputs(cls, names: Sequence[str]) -> Self:
        """Return the origins of a model's own input columns. An embedding is one column."""
        positions: dict[str, int] = {}
        by_name: dict[str, Origin] = {}
        for name in names:
            column = whole_column(name)
            by_name[name] = (positions.setdefault(column, len(positions)),)
        return cls(list(positions), by_name)

    def of(self, names: Iterable[str]) -> Origin:
        """Return the origin of a feature that is made from the columns `names`."""
        return tuple(sorted({position for name in names for position in self._of_one(name)}))

    def _of_one(self, name: str) -> Origin:
        if name in self.by_name:
            return self.by_name[name]
        return self.of(other for other in self.by_name if other == whole_column(name) or whole_column(other) == name)

    def renamed(self, names: Sequence[str]) -> Self:
        """Return the origins for a step that was fitted on an array, and so takes the columns by position."""
        return replace(self, by_name=dict(zip(names, self.by_name.values(), strict=True)))

    def after(self, step: Transformer) -> Self:
        """Return the origins of the columns that a Pipeline's step gives."""
        if isinstance(step, Derive):
            made = {name: self.of(step.restricted_to([name]).input_types_) for name in step.expressions}
            gone = {*(step.drop or ())}
            kept = {name: origin for name, origin in self.by_name.items() if whole_column(name) not in made}
            return replace(self, by_name={name: origin for name, origin in (kept | made).items() if name not in gone})
        names = list(dict.fromkeys([*self.by_name, *step.input_columns]))
        layout = step._layout(names)
        return replace(self, by_name={names[place] + suffix: self.of([names[place]]) for place, suffix in layout})

    def with_generated(self, model: Any) -> Self:
        """Return these origins, and those of the features that `model` generates."""
        made = {
            name: self.of(sources)
            for generator in (model._generated.generators if model._generated else ())
            for name, sources in zip(generator.names, generator.origins, strict=True)
        }
        return replace(self, by_name=self.by_name | made)


class Players:
    """Some features, grouped by their origin.

    Attributes
    ----------
    of_features : ndarray of int64
        The player of each feature.
    """

    def __init__(self, features: Iterable[str], origins: Origins) -> None:
        numbers: dict[Origin, int] = {}
        players = [numbers.setdefault(origins.of([name]), len(numbers)) for name in features]
        self.of_features = np.array(players, np.int64)
        self._origins = list(numbers)
        self._n_columns = len(origins.columns)

    def __len__(self) -> int:
        return len(self._origins)

    def by_column(self, values: np.ndarray) -> np.ndarray:
        """Return the players' values, (players, rows), as those of the user's columns."""
        totals = np.zeros((self._n_columns, values.shape[1]))
        for origin, of_player in zip(self._origins, values, strict=True):
            for position in origin:
                totals[position] += of_player / len(origin)
        return totals
