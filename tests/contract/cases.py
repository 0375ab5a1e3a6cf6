"""The rows of the contract suite. A new model joins it through `CASES` in a module of `families/`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import pytest
from sklearn.base import clone, is_classifier

from tests.helpers import FEATURES, mixed_table


@dataclass(frozen=True)
class Case:
    """A small but typical model. The defaults suit any classifier or regressor."""

    model: object
    variant: str = ""
    n_rows: int = 140_000  # more than two blocks, so that merging matters
    make_rows: Callable | None = None  # (n_rows, seed) -> Arrow table; by default mixed features and one target
    target: str | None = None  # by default "label" or "amount"
    fit: Callable | None = None  # (model, data, **options) -> model
    apply: Callable | None = None  # (model, data) -> an array, lazy for lazy data
    takes_weights: bool = True
    weights_repeat_rows: bool = False  # whether whole weights give the predictions of repeated rows
    sklearn_checks: bool = True
    sklearn_model: object = None  # what check_estimator gets, if not `model`
    sklearn_failures: dict = field(default_factory=dict)  # check -> why it cannot pass

    @property
    def name(self):
        return "-".join(filter(None, [type(self.model).__name__, self.variant]))

    @property
    def y(self):
        return self.target or ("label" if is_classifier(self.model) else "amount")

    def rows(self, n_rows=None, seed=0):
        if self.make_rows:
            return self.make_rows(n_rows or self.n_rows, seed)
        return mixed_table(n_rows or self.n_rows, seed).select([*FEATURES, self.y])

    def fitted(self, data, **options):
        model = clone(self.model)
        return self.fit(model, data, **options) if self.fit else model.fit(data, self.y, **options)

    def outputs(self, model, data):
        if self.apply:
            return self.apply(model, data)
        return next(getattr(model, m) for m in ("predict_proba", "decision_function", "predict") if hasattr(model, m))(
            data
        )


MANY_FITS = ("Auto", "Stacking", "Voting", "Halving", "Calibrated", "Conformal", "TunedThreshold")


def all_cases():
    paths = sorted(Path(__file__).with_name("families").glob("*.py"))
    return [case for path in paths for case in import_module(f"tests.contract.families.{path.stem}").CASES]


def for_cases(applies=lambda case: True):
    cases = [pytest.param(case, id=case.name, marks=marks_for(case.name)) for case in all_cases() if applies(case)]
    return pytest.mark.parametrize("case", cases)


def marks_for(name):
    """Models that make many fits on folds are left to the slow run."""
    return [pytest.mark.slow] if name.startswith(MANY_FITS) else []


def is_standard(case):
    """Whether the case is a classifier or regressor on the default table."""
    return case.make_rows is None and case.fit is None


RESAMPLES_ROWS = {
    "check_sample_weight_equivalence_on_dense_data": "a resample draws rows, so a weight of 2 is not two rows",
}
