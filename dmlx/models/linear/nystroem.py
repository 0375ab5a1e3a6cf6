"""What the kernel models share: Nyström's approximation.

m rows are drawn as landmarks. With U Λ Uᵀ their own kernel matrix, a row's features Λ^(-1/2) Uᵀ k(landmarks, x) have
inner products that approximate the kernel, and a linear model is fitted on those. Where every row is a landmark, that
is the exact kernel model. Making a row's features costs 2 m² operations, and they stay on the workers, at 4 m bytes a
row, if they fit. A pass then costs 4 m operations a row and score. The model is a weight for each landmark.

The kernels act on the encoded terms. Two rows' one-hot terms have an inner product of 1 for each level that they share,
so categories stay codes here too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.linalg import eigh
from scipy.special import logsumexp

from dmlx import engine, rules, simd
from dmlx.data.dataset import Dataset
from dmlx.data.encoding import Encoding, Terms, fit_encoding, variance_of
from dmlx.data.plan import Block
from dmlx.data.records import has_form, stored
from dmlx.errors import DmlxError
from dmlx.jit import helper, kernel
from dmlx.models.linear.estimator import POSITIVE, ScoreClassifier, SolverModel
from dmlx.models.linear.terms import solver_block_rows
from dmlx.optimize import lanes
from dmlx.optimize.descent import StepSchedule
from dmlx.optimize.lanes import N_LANES
from dmlx.optimize.losses import Loss
from dmlx.optimize.problem import Design, Problem
from dmlx.optimize.rows import TILE_ROWS, ProblemRows, RowReader, SparseTerms, empty_tiles, fill_tiles
from dmlx.optimize.scores import linear_scores
from dmlx.optimize.solvers import settings_for, solve
from dmlx.sampling.streams import stream_key, uniforms

_MAX_LANDMARKS = 10_000
_CELLS_AT_ONCE = 2**18
_GROUP = 4 * N_LANES  # landmarks that are compared together
# As shares of the largest eigenvalue: the least that gives a feature, and the least whose feature float32 can compute.
_MIN_EIGENVALUE = 1e-10
_MIN_FLOAT32_EIGENVALUE = 1e-5
_TINY = 1e-25  # added to kernel values, since some processors are slow on numbers that float32 can hardly hold
_FEATURE_COST = 16  # how much more a feature costs than a stored column, so that blocks can be smaller
_DEFAULT_TOL = 1e-5  # the approximation errs by far more


@stored
@dataclass(frozen=True)
class Landmarks:
    """The landmarks l, and the kernel: exp(−gamma ‖x − l‖²) or, with a degree, (gamma x·l + coef0) ** degree."""

    dense: np.ndarray  # float64 (ordered columns, landmarks)
    active: np.ndarray  # int32 (categorical columns, landmarks)
    # float64 (ordered columns,): added to all dense terms, since inner products depend on the origin
    shifts: np.ndarray
    gamma: float
    degree: int | None
    coef0: float

    def __len__(self) -> int:
        return self.dense.shape[1]

    def typical_levels(self, encoding: Encoding) -> dict[int, np.ndarray]:
        """Return what each typical level of `Encoding.typical_terms` adds to a row's comparison with each landmark.

        `_compare_levels` takes it for a level that no landmark has. Under the RBF kernel, the additions make a row's
        decision value the mean of those that it would have with each training row's level. A polynomial kernel gets
        the mean inner product.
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
        """Yield the kernel's values, (rows, landmarks), a few rows at a time. No row's depend on the others."""
        size = TILE_ROWS * max(1, _CELLS_AT_ONCE // len(self) // TILE_ROWS)
        landmarks = lanes.aligned_empty((len(self.dense), -(-len(self) // _GROUP) * _GROUP))
        landmarks[:, : len(self)] = self.dense + self.shifts[:, None]
        landmarks[:, len(self) :] = 0
        for start in range(0, len(terms.dense), size):
            part = slice(start, start + size)
            dense = terms.dense[part] + self.shifts
            values = np.empty((len(dense), len(self)))
            _compare_dense(dense, landmarks, self.degree is None, np.empty(_GROUP), values)
            if len(self.active):
                _compare_levels(terms.active[part], self.active, self.degree is None, values)
            for column, (term, addition) in enumerate((typical or {}).items()):
                values[terms.active[part, column] == term] += addition
            if self.degree is None:
                values *= -self.gamma
            yield part, np.exp(values, out=values) if self.degree is None else self._polynomial(values)

    def _polynomial(self, products: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = result = self.gamma * products + self.coef0
            for _ in range((self.degree or 1) - 1):
                result = result * values
        if not np.abs(result).max() < 1e30:
            raise DmlxError("The polynomial kernel overflows on these rows. Lower degree or gamma, or standardize.")
        return result


@kernel(writes=("scratch", "out"))
def _compare_dense(
    dense: np.ndarray, landmarks: np.ndarray, as_distance: bool, scratch: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with each row's squared distance to each landmark, or else with their inner product.

    A group of landmarks stays in the cache, and its sums in registers, while the rows go by.
    """
    for start in range(0, landmarks.shape[1], _GROUP):
        for row in range(len(out)):
            first = second = third = fourth = lanes.spread(0.0)
            for column in range(len(landmarks)):
                value = lanes.spread(dense[row, column])
                values = landmarks[column]
                first = _compared(lanes.load(values, start), value, as_distance, first)
                second = _compared(lanes.load(values, start + N_LANES), value, as_distance, second)
                third = _compared(lanes.load(values, start + 2 * N_LANES), value, as_distance, third)
                fourth = _compared(lanes.load(values, start + 3 * N_LANES), value, as_distance, fourth)
            simd.store(scratch, 0, first)
            simd.store(scratch, N_LANES, second)
            simd.store(scratch, 2 * N_LANES, third)
            simd.store(scratch, 3 * N_LANES, fourth)
            sums = out[row, start : start + _GROUP]
            for landmark in range(len(sums)):
                sums[landmark] = scratch[landmark]


@helper
def _compared(landmarks: Any, value: Any, as_distance: bool, sums: Any) -> Any:
    if as_distance:
        difference = simd.multiply_add(landmarks, lanes.spread(-1.0), value)
        return simd.multiply_add(difference, difference, sums)
    return simd.multiply_add(landmarks, value, sums)


@kernel(writes=("out",))
def _compare_levels(active: np.ndarray, landmark_active: np.ndarray, as_distance: bool, out: np.ndarray) -> None:
    """Add the categorical columns' part to what `_compare_dense` gave."""
    for row in range(len(out)):
        sums = out[row]
        for column in range(len(landmark_active)):
            level = active[row, column]
            levels = landmark_active[column]
            for landmark in range(len(sums)):
                shared = 1.0 * ((levels[landmark] == level) & (level >= 0))
                distance = 1.0 * (level >= 0) + 1.0 * (levels[landmark] >= 0) - 2.0 * shared
                sums[landmark] += distance if as_distance else shared


class _LandmarkCandidates(NamedTuple):
    """A weighted sample: the rows with the least of exponential random times whose rates are their weights."""

    times: np.ndarray
    dense: np.ndarray
    active: np.ndarray


def _draw_candidates(block: Block, reader: RowReader, key: int, n_landmarks: int) -> _LandmarkCandidates:
    times = -np.log(uniforms(key, block.start, block.start + block.rows.num_rows))
    weights = reader.roles.weights(block)
    eligible = np.arange(len(times)) if weights is None else np.flatnonzero(weights)
    times = times if weights is None else times[eligible] / weights[eligible]
    first = np.argsort(times, stable=True)[:n_landmarks]
    return _LandmarkCandidates(times[first], *reader.encoding(block.rows.take(eligible[first])))


def _merge_candidates(
    earlier: _LandmarkCandidates, later: _LandmarkCandidates, n_landmarks: int
) -> _LandmarkCandidates:
    both = [np.concatenate(pair) for pair in zip(earlier, later, strict=True)]
    first = np.argsort(both[0], stable=True)[:n_landmarks]
    return _LandmarkCandidates(*(part[first] for part in both))


class KernelModel(SolverModel):
    """A linear model of the features that the landmarks span. A subclass's `_fit` calls `_fit_kernel`."""

    _rules: ClassVar[dict[str, rules.Rule]] = SolverModel._rules | {
        "kernel": rules.one_of("rbf", "poly"),
        "degree": rules.whole(1, 20),
        "gamma": rules.one_of("scale", "auto") | POSITIVE,
        "coef0": rules.number(0),
        "n_components": rules.whole(1, _MAX_LANDMARKS),
    }
    kernel: str
    degree: int
    gamma: str | float
    coef0: float
    n_components: int
    _n_scores: Any

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        n_landmarks = min(n_rows, self.n_components)
        return 1e-9 * n_landmarks * (n_rows * (30 + 0.05 * n_columns + 0.1 * n_landmarks) + n_landmarks**2)

    def _nanoseconds_per_row(self) -> float:
        return len(self.landmarks_) * (3 + 0.05 * len(self.columns_))

    def _fit_kernel(self, data: Dataset, loss: Loss, strength: float, centre: float = 0.0, scale: float = 1.0) -> None:
        """Minimise Σ weight × loss + strength ‖w‖² / 2. The solver sees a numeric target as (y − centre) / scale."""
        self.encoding_ = fit_encoding(data.features, self.standardize)
        weight_ratio = self._profile_weights(data)
        reader = RowReader(self.encoding_, data.roles, centre, scale)
        self.landmarks_ = self._draw_landmarks(data, reader)
        projection, design, n_fine = _feature_map(self.landmarks_)
        l2 = np.concatenate([[0.0], design.factors**2 * strength / data.weights.total])
        compiled = loss.compiled(self._n_scores)
        weights = data.weights
        problem = Problem(compiled, design, 0 * l2, l2, weights.total, weights.n_positive, weight_ratio=weight_ratio)
        problem = problem.with_target_scale(scale)
        feature_map = _KernelMap(self.landmarks_, projection[:n_fine], projection[n_fine:].astype(np.float32))
        if isinstance(self, ScoreClassifier) and len(self.labels_) == 1:
            solution, settings = self._only_class(problem)
        else:
            tol = _DEFAULT_TOL if self.tol is None else self.tol
            settings = settings_for(problem, self.solver, self.max_iter, tol, StepSchedule())
            blocks = _feature_blocks(data, problem, reader, feature_map)
            solution, settings = solve(problem, blocks, settings, dense_itemsize=4)
        self._keep_record(solution, settings, problem.reported)
        coefficients = solution.point[:, 1:] * design.factors * scale
        self.dual_coef_ = coefficients @ projection
        self.intercept_ = centre + solution.point[:, 0] * scale - coefficients @ design.centres

    def _draw_landmarks(self, data: Dataset, reader: RowReader) -> Landmarks:
        n_landmarks = int(self.n_components)
        key = stream_key(self.random_state, "landmarks")
        drawn = data.blocks().map(_draw_candidates, reader, key, n_landmarks)
        chosen = engine.compute_one(drawn.reduce("svm-landmarks", partial(_merge_candidates, n_landmarks=n_landmarks)))
        degree = int(self.degree) if self.kernel == "poly" else None
        shifts = self.encoding_.centres * (degree is not None and not self.standardize)
        return Landmarks(
            chosen.dense.T.copy(), chosen.active.T.copy(), shifts, self._gamma(data), degree, float(self.coef0)
        )

    def _gamma(self, data: Dataset) -> float:
        """Return `gamma` as a number. The default gives two typical rows an RBF kernel value of e⁻²."""
        if not isinstance(self.gamma, str):
            return float(self.gamma)
        if self.gamma == "auto":
            return 1 / len(data.features)
        variances = [variance_of(feature) for feature in data.features if feature.levels is None]
        columns = [feature.levels.weight / feature.levels.weight.sum() for feature in data.features if feature.levels]
        level_variance = sum(shares @ (1 - shares) for shares in columns)
        return 1 / (float(np.sum(variances / self.encoding_.scales**2) + level_variance) or 1.0)

    @property
    def gamma_(self) -> float:
        """The value of `gamma` that the kernel uses."""
        return self.landmarks_.gamma

    def _scores(self, rows: pa.Table) -> np.ndarray:
        point = np.column_stack([self.intercept_, self.dual_coef_])
        scores = np.empty((len(rows), self._n_scores))
        typical = self.landmarks_.typical_levels(self.encoding_)
        for part, values in self.landmarks_.similarities(self.encoding_.typical_terms(rows), typical):
            scores[part] = linear_scores(Terms(values, np.empty((len(values), 0), np.int32)), point)
        return scores

    def _check_state(self) -> None:
        landmarks = self.landmarks_
        encoding = self.encoding_
        if not (
            encoding.is_sound()
            and len(landmarks)
            and (landmarks.degree is None or self._rules["degree"].accepts(landmarks.degree))
            and has_form(landmarks.dense, np.float64, len(encoding.ordered), len(landmarks))
            and has_form(landmarks.active, np.int32, len(encoding.categorical), len(landmarks))
            and has_form(landmarks.shifts, np.float64, len(encoding.ordered))
            and has_form(self.dual_coef_, np.float64, self._n_scores, len(landmarks))
            and has_form(self.intercept_, np.float64, self._n_scores)
        ):
            raise ValueError("the landmarks do not fit the columns")


class _KernelMap(NamedTuple):
    """The landmarks, and the rows of the projection. Those of small eigenvalues cancel too much for float32."""

    landmarks: Landmarks
    fine: np.ndarray  # float64 (features, landmarks)
    coarse: np.ndarray  # float32, for the other features, which so take half the time


def _feature_map(landmarks: Landmarks) -> tuple[np.ndarray, Design, int]:
    """Return the projection, (features, landmarks), the features' centres and scales, and how many need float64."""
    batches = landmarks.similarities(Terms(landmarks.dense.T, landmarks.active.T))
    kernel_matrix = np.vstack([values for _, values in batches])
    eigenvalues, vectors = eigh(kernel_matrix, driver="evd", overwrite_a=True)
    kept = eigenvalues > _MIN_EIGENVALUE * eigenvalues[-1]
    roots = np.sqrt(eigenvalues[kept])
    vectors = vectors[:, kept]
    design = Design(1.0, vectors.mean(axis=0) * roots, len(landmarks) ** 0.5 / roots, np.zeros(len(roots)))
    n_fine = int((eigenvalues[kept] < _MIN_FLOAT32_EIGENVALUE * max(eigenvalues[-1], 1e-5)).sum())
    return np.ascontiguousarray((vectors / roots).T), design, n_fine


def _feature_blocks(data: Dataset, problem: Problem, reader: RowReader, feature_map: _KernelMap) -> engine.Blocks:
    """Return the rows' features. They are far wider than the rows, so the blocks are smaller than usual."""
    max_rows = engine.tuning.kernel_cells_per_block // (problem.n_terms - 1)
    size = min(solver_block_rows(data, problem, _FEATURE_COST), max_rows)
    blocks = data.blocks(rows_per_block=size)
    return blocks.map(_features, reader, engine.broadcast("svm-landmarks", feature_map))


def _features(block: Block, reader: RowReader, feature_map: _KernelMap) -> ProblemRows:
    landmarks, fine, coarse = feature_map
    rows, targets, weights = reader.weighted_rows(block)
    tiles = empty_tiles(len(targets), len(fine) + len(coarse), np.float32)
    for part, values in landmarks.similarities(reader.encoding(rows)):
        features = np.vstack([fine @ values.T, coarse @ np.add(values.T, _TINY, dtype=np.float32)], dtype=np.float32)
        fill_tiles(features, False, tiles[part.start // TILE_ROWS : part.stop // TILE_ROWS])
    return ProblemRows(tiles, SparseTerms.none(), targets, weights)
