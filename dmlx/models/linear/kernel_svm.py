"""A kernel SVM by Nyström's approximation.

m rows are drawn as landmarks. With U Λ Uᵀ their own kernel matrix, a row's features Λ^(-1/2) Uᵀ k(landmarks, x) have
inner products that approximate the kernel, and a linear SVM is fitted on those. Where every row is a landmark, that is
the exact SVM. Making a row's features costs 2 m² operations, and they stay on the workers, at 4 m bytes a row, if they
fit. A pass then costs 4 m operations a row and score. The model is a weight for each landmark.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy.linalg import eigh

from dmlx import engine, rules
from dmlx.data.dataset import Dataset
from dmlx.data.encoding import Terms, fit_encoding, variance_of
from dmlx.data.plan import Block, block_rows
from dmlx.data.records import has_form
from dmlx.models.linear.estimator import INVERSE_PENALTY, POSITIVE, Solved
from dmlx.models.linear.kernels import Landmarks, draw_candidates, merge_candidates
from dmlx.models.linear.svm import MARGIN_LOSSES, MarginClassifier
from dmlx.optimize.problem import Design, Problem, Reader, Rows
from dmlx.optimize.schedule import Schedule
from dmlx.optimize.scores import linear_scores
from dmlx.optimize.solvers import settings_for, solve
from dmlx.sampling.streams import stream_key

MOST_LANDMARKS = 10_000
_FEATURES_A_BLOCK = 2**24
_LEAST_EIGENVALUE = 1e-10  # as a share of the largest
_TOLERANCE = 1e-5  # the approximation errs by far more


class KernelSVC(MarginClassifier, Solved):
    """An SVM with an RBF or polynomial kernel, approximated through `n_components` landmarks.

    docs/linear-models.md describes the parameters.
    """

    _rules: ClassVar[dict[str, rules.Rule]] = Solved._rules | {
        "C": INVERSE_PENALTY,
        "kernel": rules.one_of("rbf", "poly"),
        "degree": rules.whole(1, 20),
        "gamma": rules.one_of("scale", "auto") | POSITIVE,
        "coef0": rules.number(0),
        "n_components": rules.whole(1, MOST_LANDMARKS),
        "loss": rules.one_of(*MARGIN_LOSSES),
        "class_weight": rules.CLASS_WEIGHT,
        "solver": rules.one_of("auto", "newton", "lbfgs", "gd"),
    }
    C: float
    kernel: str
    degree: int
    gamma: str | float
    coef0: float
    n_components: int
    loss: str

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: str = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 1.0,
        n_components: int = 1000,
        loss: str = "squared_hinge",
        standardize: bool = True,
        class_weight: Any = None,
        categorical_features: Any = None,
        solver: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    def _fit(self, data: Dataset) -> None:
        self.encoding_ = fit_encoding(data.features, self.standardize)
        weight_ratio = self._study_weights(data)
        reader = Reader(self.encoding_, data.roles)
        self.landmarks_ = self._draw_landmarks(data, reader)
        projection, design = _feature_map(self.landmarks_)
        l2 = np.concatenate([[0.0], design.factors**2 / (self.C * data.weights.total)])
        loss = MARGIN_LOSSES[self.loss].compiled(self._n_scores)
        problem = Problem(loss, design, [], np.zeros(len(l2)), l2, data.weights.total, weight_ratio=weight_ratio)
        if len(self.labels_) > 1:
            tol = _TOLERANCE if self.tol is None else self.tol
            settings = settings_for(problem, self.solver, self.max_iter, tol, Schedule("adaptive", None))
            blocks = _feature_blocks(data, reader, self.landmarks_, projection)
            solution = solve(problem, blocks, settings, data, 4 * len(projection))
        else:
            solution, settings = self._only_class(problem)
        self._keep_record(solution, settings, problem.reported)
        slopes = solution.point[:, 1:] * design.factors
        self.dual_coef_, self.intercept_ = slopes @ projection, solution.point[:, 0] - slopes @ design.centres

    def _draw_landmarks(self, data: Dataset, reader: Reader) -> Landmarks:
        n_wanted = int(self.n_components)
        drawn = data.blocks().map(draw_candidates, reader, stream_key(self.random_state, "landmarks"), n_wanted)
        chosen = engine.compute_one(drawn.reduce("svm-landmarks", partial(merge_candidates, n_wanted=n_wanted)))
        degree = int(self.degree) if self.kernel == "poly" else None
        shifts = self.encoding_.centres * (degree is not None and not self.standardize)
        return Landmarks(
            chosen.dense.T.copy(), chosen.active.T.copy(), shifts, self._gamma(data), degree, float(self.coef0)
        )

    def _gamma(self, data: Dataset) -> float:
        """By default, one over the terms' total variance, so that two typical rows are at a kernel value of e⁻²."""
        if not isinstance(self.gamma, str):
            return float(self.gamma)
        if self.gamma == "auto":
            return 1 / len(data.features)
        variances = [variance_of(feature) for feature in data.features if feature.levels is None]
        shares = [feature.levels.weight / feature.levels.weight.sum() for feature in data.features if feature.levels]
        return 1 / (float(np.sum(variances / self.encoding_.scales**2) + sum(own @ (1 - own) for own in shares)) or 1.0)

    @property
    def gamma_(self) -> float:
        return self.landmarks_.gamma

    def _scores(self, rows: pa.Table) -> np.ndarray:
        point, scores = np.column_stack([self.intercept_, self.dual_coef_]), np.empty((rows.num_rows, self._n_scores))
        typical = self.landmarks_.typical_levels(self.encoding_)
        for part, values in self.landmarks_.similarities(self.encoding_.typical_terms(rows), typical):
            scores[part] = linear_scores(Terms(values, np.empty((len(values), 0), np.int32)), point)
        return scores

    def _check_state(self) -> None:
        marks, encoding = self.landmarks_, self.encoding_
        if not (
            encoding.is_sound()
            and len(marks)
            and (marks.degree is None or self._rules["degree"].accepts(marks.degree))
            and has_form(marks.dense, np.float64, len(encoding.ordered), len(marks))
            and has_form(marks.active, np.int32, len(encoding.categorical), len(marks))
            and has_form(marks.shifts, np.float64, len(encoding.ordered))
            and has_form(self.dual_coef_, np.float64, self._n_scores, len(marks))
            and has_form(self.intercept_, np.float64, self._n_scores)
        ):
            raise ValueError("the landmarks do not fit the columns")


def _feature_map(landmarks: Landmarks) -> tuple[np.ndarray, Design]:
    """The projection, (features, landmarks), and the features' centres and scales among the landmarks themselves."""
    own = np.vstack([values for _, values in landmarks.similarities(Terms(landmarks.dense.T, landmarks.active.T))])
    eigenvalues, vectors = eigh(own, driver="evd", overwrite_a=True)
    kept = eigenvalues > _LEAST_EIGENVALUE * eigenvalues[-1]
    roots, vectors = np.sqrt(eigenvalues[kept]), vectors[:, kept]
    design = Design(1.0, vectors.mean(axis=0) * roots, len(landmarks) ** 0.5 / roots, np.zeros(len(roots)))
    return np.ascontiguousarray((vectors / roots).T), design


def _feature_blocks(data: Dataset, reader: Reader, landmarks: Landmarks, projection: np.ndarray) -> engine.Blocks:
    """Features are far wider than rows, so each block is cut into as many smaller ones as that takes."""
    size = _FEATURES_A_BLOCK // len(projection)
    n_cuts = -(-min(len(data.table), block_rows(len(data.column_names))) // size)
    runs = [
        engine.Partition(run.first * n_cuts, _cut, (run.produce, run.args, size)) for run in data.blocks().partitions
    ]
    return engine.Blocks(runs).map(_features, reader, engine.broadcast("svm-landmarks", (landmarks, projection)))


def _cut(produce: Callable[..., Iterable[Block]], args: tuple, size: int) -> Iterator[Block]:
    for start, rows in produce(*args):
        yield from (Block(start + first, rows.slice(first, size)) for first in range(0, len(rows), size))


def _features(block: Block, reader: Reader, feature_map: tuple[Landmarks, np.ndarray]) -> Rows:
    (landmarks, projection), (rows, targets, weights) = feature_map, reader.weighted_rows(block)
    features = np.empty((len(projection), len(targets)), np.float32)
    for part, values in landmarks.similarities(reader.encoding(rows)):
        features[:, part] = projection @ values.T
    return Rows(features, np.empty((len(targets), 0), np.int32), targets, weights)
