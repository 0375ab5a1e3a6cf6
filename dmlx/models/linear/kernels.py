"""RBF and polynomial kernels between rows and landmarks, and the seeded choice of landmarks.

The kernels act on the encoded terms. Two rows' one-hot terms have an inner product of 1 for each level that they share,
so categories stay codes here too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from dmlx.data.encoding import Encoding, Terms
from dmlx.data.plan import Block
from dmlx.data.records import stored
from dmlx.errors import DmlxError
from dmlx.jit import kernel
from dmlx.optimize.problem import Reader
from dmlx.sampling.streams import uniforms

_CELLS_AT_ONCE = 2**18


@stored
@dataclass(frozen=True)
class Landmarks:
    """exp(−gamma ‖x − l‖²) for each landmark l or, with a degree, (gamma x·l + coef0) ** degree."""

    dense: np.ndarray  # float64 (ordered columns, landmarks)
    active: np.ndarray  # int32 (categorical columns, landmarks)
    shifts: (
        np.ndarray
    )  # float64 (ordered columns,): added to all dense terms, since inner products depend on the origin
    gamma: float
    degree: int | None
    coef0: float

    def __len__(self) -> int:
        return self.dense.shape[1]

    def typical_levels(self, encoding: Encoding) -> dict[int, np.ndarray]:
        """Return what each typical level of `Encoding.typical_terms` adds to `_compare`, for each landmark.

        To `_compare` it is a level of its own. Under the RBF kernel, the additions make a row's decision value the mean
        of those that it would have with each training row's level. A polynomial kernel gets the mean inner product.
        """
        if encoding.level_shares is None or encoding.missing_shares is None:
            return {}
        term_shares = np.concatenate([np.zeros(len(encoding.ordered)), encoding.level_shares, [0.0]])  # last: NO_TERM
        additions = {}
        for column, (levels, missing) in enumerate(zip(self.active, encoding.missing_shares, strict=True)):
            same = term_shares.take(levels, mode="wrap")
            if self.degree is None:
                # Against another level, a missing value is 1 nearer and the same level is 2 nearer. Against a landmark
                # without a level, a missing value is 1 nearer too.
                shares = np.stack([np.maximum(1 - same - missing, 0), np.full(len(same), missing), same])
                exponents = np.where(shares > 0, self.gamma * np.arange(3.0)[:, None], -np.inf)
                additions[encoding.n_terms + column] = -logsumexp(exponents, axis=0, b=shares) / self.gamma
            else:
                additions[encoding.n_terms + column] = same
        return additions

    def similarities(
        self, terms: Terms, typical: dict[int, np.ndarray] | None = None
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """The kernel's values, (rows, landmarks), a few rows at a time. A row's do not depend on the others."""
        size, marks = max(16, _CELLS_AT_ONCE // len(self)), self.dense + self.shifts[:, None]
        for start in range(0, len(terms.dense), size):
            part = slice(start, start + size)
            values = np.empty((len(terms.dense[part]), len(self)))
            _compare(
                terms.dense[part] + self.shifts, terms.active[part], marks, self.active, self.degree is None, values
            )
            for column, (term, addition) in enumerate((typical or {}).items()):
                values[terms.active[part, column] == term] += addition
            yield part, np.exp(-self.gamma * values) if self.degree is None else self._polynomial(values)

    def _polynomial(self, products: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = result = self.gamma * products + self.coef0
            for _ in range((self.degree or 1) - 1):
                result = result * values
        if not np.abs(result).max() < 1e30:
            raise DmlxError("The polynomial kernel overflows on these rows. Lower degree or gamma, or standardize.")
        return result


@kernel(writes=("out",))
def _compare(
    dense: np.ndarray, active: np.ndarray, marks: np.ndarray, marked: np.ndarray, as_distance: bool, out: np.ndarray
) -> None:
    """Each row's squared distance to each landmark, or else its inner product."""
    for row in range(len(out)):
        sums = out[row]
        for at in range(len(sums)):
            sums[at] = 0.0
        for column in range(len(marks)):
            own, theirs = dense[row, column], marks[column]
            for at in range(len(sums)):
                sums[at] += (own - theirs[at]) ** 2 if as_distance else own * theirs[at]
        for column in range(len(marked)):
            level, levels = active[row, column], marked[column]
            for at in range(len(sums)):
                shared = 1.0 * ((levels[at] == level) & (level >= 0))
                sums[at] += 1.0 * (level >= 0) + 1.0 * (levels[at] >= 0) - 2.0 * shared if as_distance else shared


class Candidates(NamedTuple):
    """The rows that finish a race first, where a row's time is exponential with its weight as the rate."""

    times: np.ndarray
    dense: np.ndarray
    active: np.ndarray


def draw_candidates(block: Block, reader: Reader, key: int, n_wanted: int) -> Candidates:
    times = -np.log(uniforms(key, block.start, block.start + block.rows.num_rows))
    weights = reader.roles.weights(block)
    eligible = np.arange(len(times)) if weights is None else np.flatnonzero(weights)
    times = times if weights is None else times[eligible] / weights[eligible]
    first = np.argsort(times, stable=True)[:n_wanted]
    return Candidates(times[first], *reader.encoding(block.rows.take(eligible[first])))


def merge_candidates(earlier: Candidates, later: Candidates, n_wanted: int) -> Candidates:
    both = [np.concatenate(pair) for pair in zip(earlier, later, strict=True)]
    first = np.argsort(both[0], stable=True)[:n_wanted]
    return Candidates(*(part[first] for part in both))
