"""What the linear estimators share: from a table to a problem, and from its solution to coefficients.

A fit encodes the columns as terms of unit size, states a `Problem` and hands it to a solver of `dmlx.optimize`. The
model keeps the weights of the encoded terms, and converts them to the columns' own units for `coef_`.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs
from dmlx.data.encoding import Encoding
from dmlx.data.records import has_form
from dmlx.data.tfidf import TextVocabulary
from dmlx.data.weighting import has_dominant_rows, typical_weight_ratio, with_level_shares
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.base import Classifier, Estimator
from dmlx.models.compiled import compiled
from dmlx.models.features.estimator import FEATURE_RULES, GeneratingModel
from dmlx.models.features.text import TextTerms
from dmlx.models.inference import per_row
from dmlx.models.linear.terms import TermPlan, problem_blocks
from dmlx.models.linear.text_terms import choose_text_penalties, with_text_penalties, without_text
from dmlx.optimize import sgd
from dmlx.optimize.descent import StepSchedule
from dmlx.optimize.fold_fits import EXCLUDING_PENALTY
from dmlx.optimize.line_search import Solution
from dmlx.optimize.losses import CompiledLoss, Loss
from dmlx.optimize.path import SolutionPath
from dmlx.optimize.problem import Problem
from dmlx.optimize.rows import RowReader
from dmlx.optimize.scores import LinearScorer
from dmlx.optimize.solvers import MAX_COEFFICIENTS, STOCHASTIC, SolverSettings, settings_for, solve
from dmlx.plots.specs import ChartSpec, Facts, Lines, Listing

POSITIVE = rules.number(0, strict=True)
# A model file or a pipeline file spells infinity in its own way, so it has no JSON schema.
INVERSE_PENALTY = POSITIVE | rules.Rule(
    "infinity", lambda value: isinstance(value, float | np.floating) and value == math.inf, ()
)
SOLVER = rules.one_of("auto", "direct", "newton", "lbfgs", "gd", *STOCHASTIC)
# scikit-learn's selectors need the `l1_ratio` of a LogisticRegression to be a number. Negative zero equals their
# default, and can still be told from a given 0, as `penalty="elasticnet"` needs.
UNSET_L1_RATIO = -0.0
_TEXT_NANOSECONDS = 5000
_MAX_LISTED_TERMS = 20
_MAX_LISTED_CLASSES = 5


def warn_unless_converged(model: Estimator, solution: Solution, max_iter: int, steps: str) -> None:
    """Give a `ConvergenceWarning` that says why the solver stopped short. `steps` is what its steps are called."""
    if solution.converged:
        return
    n_steps = len(solution.history) - 1
    if n_steps >= max_iter:
        cause = f" in max_iter={max_iter} {steps}. Raise max_iter or tol, or penalise more."
    else:
        cause = (
            f": after {n_steps} {steps} it found no step that lowers the loss, although it is not at the minimum. "
            "Look for extreme values, weights or step sizes, or penalise more."
        )
    warnings.warn(f"{type(model).__name__} did not converge{cause}", ConvergenceWarning, stacklevel=3)


class SolverModel(GeneratingModel):
    """A model that a solver fitted, with the record of how that went."""

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "max_iter": rules.whole(1) | rules.NONE,
        "tol": rules.number(0) | rules.NONE,
        "standardize": rules.BOOLEAN,
        "categorical_features": rules.COLUMNS,
        "random_state": rules.SEED,
    }
    solver: str
    max_iter: int | None
    tol: float | None
    standardize: bool
    random_state: int | None
    encoding_: Encoding
    _reads_matrix = True
    _family = "linear"
    _shares_profile = False  # true for an ensemble's member

    def _load(self, inputs: Inputs) -> Dataset:
        self._shares_profile = inputs.shared_features is not None
        return super()._load(inputs)

    def _profile_weights(self, data: Dataset) -> float:
        """Give `encoding_` the shares of the levels, and return the `typical_weight_ratio`."""
        weight_ratio = typical_weight_ratio(data)
        recount = self._shares_profile or weight_ratio < 1
        self.encoding_ = with_level_shares(self.encoding_, data, recount)
        return weight_ratio

    def _keep_record(self, solution: Solution, settings: SolverSettings, reported: Callable[[float], float]) -> None:
        """Store how the solver did. `reported` turns its objective into the one that users see."""
        if not np.isfinite(solution.point).all():
            raise DmlxError(f"solver={settings.solver!r} overflowed. Look for extreme values or weights in the table.")
        self.solver_ = settings.solver
        self.converged_ = bool(solution.converged)
        self.history_ = np.array([reported(value) for value in solution.history[1:]])
        self.n_iter_ = len(self.history_)
        warn_unless_converged(self, solution, settings.max_iter, f"epochs of solver={settings.solver!r}")

    def plot_history(self) -> Any:
        """Plot the objective after each epoch.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from dmlx.plots.drawing import draw

        check_is_fitted(self)
        return draw(self._history_chart())

    def _history_chart(self) -> Lines:
        curve = (np.arange(1, len(self.history_) + 1), self.history_)
        return Lines("Training loss", "epoch", "mean loss plus penalty", {"": curve})

    def report_items(self) -> list[ChartSpec]:
        facts = {"solver": self.solver_, "epochs": self.n_iter_, "converged": "yes" if self.converged_ else "no"}
        if self.n_iter_:
            facts["final loss"] = float(self.history_.min())
        charts = [self._history_chart()] if self.n_iter_ > 1 else []
        return [*charts, Facts("Training", facts)]


class LinearModel(SolverModel):
    """A model that is linear in its terms. A subclass's `_fit` calls `_problem`, `_solve` and `_keep` in turn."""

    _rules: ClassVar[dict[str, rules.Rule]] = (
        SolverModel._rules
        | FEATURE_RULES
        | {
            "penalty": rules.one_of("l2", "l1", "elasticnet") | rules.NONE,
            "l1_ratio": rules.number(0, 1) | rules.NONE,
            "fit_intercept": rules.BOOLEAN,
            "solver": SOLVER,
            "learning_rate": rules.one_of("adaptive", "invscaling", "constant"),
            "eta0": POSITIVE | rules.NONE,
            "batch_size": rules.whole(1),
            "n_replicas": rules.whole(1, 4096),
        }
    )
    _stays_sparse = True
    _reads_any_layout = True
    _packs_floats = True
    penalty: str | None
    l1_ratio: float | None
    fit_intercept: bool
    learning_rate: str
    eta0: float | None
    batch_size: int
    n_replicas: int
    weights_: np.ndarray  # float64 (scores, 1 + terms): what multiplies 1 and the encoded terms

    _strength_parameter: ClassVar[str]
    _path: SolutionPath | None = None  # only during a fit

    def fit_inputs(self, inputs: Inputs) -> Self:
        super().fit_inputs(inputs)
        del self._path
        return self

    def _load(self, inputs: Inputs) -> Dataset:
        self._path = inputs.path
        return super()._load(inputs)

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        if self.solver in ("gd", *STOCHASTIC):
            return 1e-9 * (self.max_iter or 100) * n_rows * (40 + 2 * n_columns)
        n_steps = 1 if self._target_use == "response" else 10
        return 1e-9 * (n_steps * n_rows * (20 + n_columns + 0.02 * n_columns**2) + 0.1 * n_columns**3)

    def _path_position(self) -> tuple[str, float] | None:
        """Strong penalties come first. A fit that may stop short is left out, since its start would show."""
        if self.solver in ("gd", *STOCHASTIC) or self.max_iter is not None or self.tol is not None:
            return None
        others = self.get_params()
        value = others.pop(self._strength_parameter)
        # The text of a long array would leave out items.
        spelled = {name: list(given) if np.ndim(given) else given for name, given in others.items()}
        return f"{type(self).__name__}({spelled})", value if self._strength_parameter == "C" else -value

    def check_params(self) -> None:
        super().check_params()
        if self.l1_ratio and self.l1_ratio != self._penalty_shares[0]:
            message = f"l1_ratio={self.l1_ratio} contradicts penalty={self.penalty!r}. Give only one of them."
            raise ParameterError(message, "l1_ratio")
        loss = getattr(self, "loss", "logistic")
        if self.solver == "direct" and (loss != "squared_error" or self._penalty_shares[0]):
            setting = f"l1_ratio={self.l1_ratio}" if self.l1_ratio else f"penalty={self.penalty!r}"
            asked = f"the {loss} loss" if loss != "squared_error" else setting
            message = f"solver='direct' solves least squares and ridge only, and cannot take {asked}. Use 'auto'."
            raise ParameterError(message, "solver")

    @property
    def _penalty_shares(self) -> tuple[float, float]:
        """The L1 and the L2 share of the penalty. Beside the default penalty, `l1_ratio` alone decides them."""
        if self.penalty is None:
            return 0.0, 0.0
        if self.penalty == "l1":
            return 1.0, 0.0
        if self.l1_ratio is None or np.signbit(self.l1_ratio):
            return (0.5, 0.5) if self.penalty == "elasticnet" else (0.0, 1.0)
        return float(self.l1_ratio), 1 - float(self.l1_ratio)

    def _problem(self, data: Dataset, loss: CompiledLoss, strength: float) -> tuple[Problem, TermPlan]:
        """Set `encoding_`, whose terms have unit size, and return the problem with a penalty of this strength."""
        path = self._path or SolutionPath()
        plan = path.terms = path.terms or TermPlan.of(data, self.fit_intercept, self._texts)
        self.encoding_ = plan.encoding
        l1_share, l2_share = self._penalty_shares
        problem = plan.problem(data, loss, strength * l1_share, strength * l2_share, self.standardize)
        self._settings(problem, data)  # refuses what is too large, before any further pass
        weight_ratio = self._profile_weights(data)
        redundant = self._complete_levels() if self.fit_intercept and not problem.l1.any() else []
        return replace(problem, weight_ratio=weight_ratio, redundant_levels=redundant), plan

    def _complete_levels(self) -> list[np.ndarray]:
        """Return the terms that occur, for each category that is never missing. Term 0 is the constant."""
        encoding = self.encoding_
        if encoding.missing_shares is None:
            return []
        columns = zip(encoding.first_terms, encoding.shares_by_column(), encoding.missing_shares, strict=False)
        return [1 + first + np.flatnonzero(shares) for first, shares, missing in columns if not missing]

    def _settings(self, problem: Problem, data: Dataset) -> SolverSettings:
        n_coefficients = problem.loss.n_scores * problem.n_terms
        if self.solver == "parallel_sgd" and int(self.n_replicas) * n_coefficients > 10 * MAX_COEFFICIENTS:
            message = f"n_replicas={self.n_replicas:,} copies of {n_coefficients:,} coefficients are too many."
            raise ParameterError(message, "n_replicas")
        # A subclass may also accept the names of scikit-learn's solvers, which all seek the optimum that "auto" finds.
        solver = self.solver if SOLVER.accepts(self.solver) else "auto"
        if solver in STOCHASTIC and has_dominant_rows(data.weights):
            solver = "lbfgs"  # steps short enough for those rows would learn nothing from the others
        schedule = StepSchedule(self.learning_rate, None if self.eta0 is None else float(self.eta0))
        return settings_for(problem, solver, self.max_iter, self.tol, schedule)

    def _solve(self, data: Dataset, problem: Problem, reader: RowReader) -> tuple[Solution, SolverSettings]:
        """Choose the penalties of any text terms, and then minimise."""
        if not problem.n_text_terms:
            return self._minimize(data, problem, reader)
        path = self._path or SolutionPath()
        blocks = None
        if path.text_penalties is None:
            lengths = [generator.names[0] for generator in self._text_generators]
            path.text_penalties, blocks = choose_text_penalties(data, problem, reader, lengths, self.random_state)
        is_relative = self._strength_parameter == "C" and (problem.has_l1 or bool(problem.l2.any()))
        problem = with_text_penalties(problem, path.text_penalties, is_relative)
        if path.text_penalties[-problem.n_text_terms :].min() < EXCLUDING_PENALTY:
            return self._minimize(data, problem, reader, blocks)
        # No text is of use, so the other terms get the solver that suits them alone.
        solution, settings = self._minimize(data, without_text(problem), replace(reader, texts=()))
        return solution._replace(point=np.pad(solution.point, ((0, 0), (0, problem.n_text_terms)))), settings

    def _minimize(
        self, data: Dataset, problem: Problem, reader: RowReader, blocks: engine.Blocks | None = None
    ) -> tuple[Solution, SolverSettings]:
        settings = self._settings(problem, data)
        if settings.solver in STOCHASTIC:
            n_replicas = int(self.n_replicas) if settings.solver == "parallel_sgd" else 1
            batch_size = int(self.batch_size) if settings.solver == "minibatch" else 1
            params = sgd.SGDParams(n_replicas, batch_size, self.random_state)
            return sgd.minimize(problem, data, reader, settings, params), settings
        itemsize = 4 if reader.dense_encoding.is_narrow(data.table.schema) else 8
        blocks = blocks or problem_blocks(data, problem, reader, is_temporary=settings.solver == "direct")
        return solve(problem, blocks, settings, itemsize, self._path, is_in_memory=not data.is_lazy)

    def _keep(
        self, solution: Solution, settings: SolverSettings, problem: Problem, plan: TermPlan, reader: RowReader
    ) -> None:
        """Store the solution as weights of the encoded terms, in the target's own units."""
        self._keep_record(solution, settings, problem.reported)
        self.weights_ = plan.weights(solution.point * reader.scale)
        self.weights_[:, 0] += reader.centre
        at_origin = self.weights_[:, 1 : 1 + len(plan.order)] @ (self.encoding_.centres / self.encoding_.scales)
        self.intercepts_ = self.weights_[:, 0] - at_origin if self.fit_intercept else np.zeros(len(at_origin))

    def _scores(self, rows: pa.Table) -> np.ndarray:
        scores = compiled(self, LinearScorer, self.encoding_, self.weights_)(self._feature_rows(rows))
        first = 1 + self.encoding_.n_terms
        for vocabulary in self._texts:
            scores += vocabulary.matrix(rows) @ self.weights_[:, first : first + len(vocabulary)].T
            first += len(vocabulary)
        return self._plus_offsets(scores, rows)

    @property
    def _texts(self) -> list[TextVocabulary]:
        """The vocabularies of the text columns, whose terms follow those of `encoding_`."""
        return [generator.vocabulary for generator in self._text_generators]

    @property
    def _text_generators(self) -> list[TextTerms]:
        generators = () if self._generated is None else self.generated_.generators
        return [generator for generator in generators if isinstance(generator, TextTerms)]

    @property
    def _n_terms(self) -> int:
        return self.encoding_.n_terms + sum(map(len, self._texts))

    def _nanoseconds_per_row(self) -> float:
        return len(self.weights_) * (3 + 0.2 * len(self._feature_columns)) + _TEXT_NANOSECONDS * len(self._texts)

    @property
    def _score_names(self) -> list[str]:
        return ["coefficient"]

    def _coefficients(self) -> np.ndarray:
        """Return the coefficients, (scores, terms), in the columns' own units and order."""
        check_is_fitted(self)
        scales = np.ones(self._n_terms)
        scales[: len(self.encoding_.scales)] = self.encoding_.scales
        return (self.weights_[:, 1:] / scales)[:, self._term_order()]

    def _term_order(self) -> np.ndarray:
        """Return the terms in the order of their columns, as users see them. The encoding puts dense terms first."""
        encoding = self.encoding_
        position_of = {column.name: position for position, column in enumerate(self._feature_columns)}
        positions = [position_of[column.name] for column in (*encoding.ordered, *encoding.categorical)]
        terms_per_column = np.diff([*range(len(encoding.ordered)), *encoding.first_terms])
        order = np.argsort(np.repeat(positions, terms_per_column), stable=True)
        return np.append(order, np.arange(encoding.n_terms, self._n_terms))

    @property
    def term_names_(self) -> np.ndarray:
        """What each entry of `coef_` multiplies, such as ``distance``, ``carrier=UA`` or ``review: not good``."""
        check_is_fitted(self)
        text_names = (name for vocabulary in self._texts for name in vocabulary.term_names)
        return np.array([*self.encoding_.term_names, *text_names], object)[self._term_order()]

    @property
    def summary(self) -> pd.DataFrame:
        """The intercept and each term's coefficient, in the columns' own units. Several classes have a column each."""
        index = pd.Index(["(intercept)", *self.term_names_], name="term")
        return pd.DataFrame(np.vstack([self.intercepts_, self._coefficients().T]), index, self._score_names)

    def report_items(self) -> list[ChartSpec]:
        if len(self.weights_) > _MAX_LISTED_CLASSES:
            return super().report_items()
        # A text term counts by its typical value where it occurs.
        text_sizes = [np.sqrt(vocabulary.mean_squares / vocabulary.shares) for vocabulary in self._texts]
        sizes = np.concatenate([np.ones(self.encoding_.n_terms), *text_sizes])
        strengths = (np.abs(self.weights_[:, 1:]).max(axis=0) * sizes)[self._term_order()]
        shown = np.sort(np.argsort(-strengths, stable=True)[:_MAX_LISTED_TERMS])
        title = "Coefficients"
        if len(shown) < len(strengths):
            title += f" (strongest {len(shown)} of {len(strengths):,})"
        listed = self.summary.iloc[[0, *(shown + 1)]]
        if "estimate" in listed and len(self.weights_) == 1:
            listed = listed.drop(columns="coefficient")
        return [*super().report_items(), Listing(title, listed.reset_index())]

    def _check_state(self) -> None:
        shape = (len(self._score_names), 1 + self._n_terms)
        fits = has_form(self.weights_, np.float64, *shape) and has_form(self.intercepts_, np.float64, shape[0])
        if not fits or not self.encoding_.is_sound():
            raise ValueError("the coefficients do not fit the columns")


class ScoreClassifier(Classifier):
    """A classifier with one score for two classes, that of the second, and otherwise one for each class."""

    def decision_function(self, X: Any) -> Any:
        """Return the raw scores of each row of `X`.

        Parameters
        ----------
        X : table
            Anything that `dmlx.as_table` takes, with the model's columns.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_classes)
            With two classes, a positive score favours the second. It is a Dask array for lazy `X`.
        """
        return per_row(self, "_decisions", X)

    @property
    def _n_scores(self) -> int:
        return len(self.labels_) if len(self.labels_) > 2 else 1

    def _scores(self, rows: pa.Table) -> np.ndarray:
        raise NotImplementedError

    def _decisions(self, rows: pa.Table) -> np.ndarray:
        scores = self._scores(rows)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def _class_scores(self, rows: pa.Table) -> np.ndarray:
        scores = self._scores(rows)
        return np.hstack([-scores, scores]) if len(self.labels_) == 2 else scores

    def _predict(self, rows: pa.Table) -> np.ndarray:
        """Choose by the raw scores, which spares the probabilities."""
        scores = self._scores(rows)
        return self.classes_.take(scores[:, 0] > self._boundary() if len(self.labels_) == 2 else scores.argmax(axis=1))

    def _boundary(self) -> float:
        """Return the score above which the second of two classes is predicted."""
        return 0.0

    def _only_class(self, problem: Problem) -> tuple[Solution, SolverSettings]:
        """Return a constant solution, for an ensemble's member whose rows have a single class."""
        point = problem.origin()
        point[:, 0] = 1.0
        return Solution(point, [0.0], True), SolverSettings("none", 0, 0.0, StepSchedule())


class LinearClassifier(LinearModel, ScoreClassifier):
    """A linear model that minimises C × Σ weight × loss + penalty."""

    _rules: ClassVar[dict[str, rules.Rule]] = LinearModel._rules | {
        "C": INVERSE_PENALTY,
        "class_weight": rules.CLASS_WEIGHT,
    }
    _strength_parameter = "C"
    C: float

    def _fit_classes(self, data: Dataset, loss: Loss) -> None:
        problem, plan = self._problem(data, loss.compiled(self._n_scores), 1 / (self.C * data.weights.total))
        reader = RowReader(self.encoding_, data.roles, sparse_columns=plan.sparse_columns, texts=plan.texts)
        solution, settings = self._solve(data, problem, reader) if len(self.labels_) > 1 else self._only_class(problem)
        self._keep(solution, settings, problem, plan, reader)

    @property
    def _score_names(self) -> list[str]:
        return list(map(str, self.labels_.to_pylist())) if self._n_scores > 1 else ["coefficient"]

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients in the columns' own units: (1, terms) for two classes, and otherwise (classes, terms)."""
        return self._coefficients()

    @property
    def intercept_(self) -> np.ndarray:
        """The intercept of each row of `coef_`."""
        return self.intercepts_
