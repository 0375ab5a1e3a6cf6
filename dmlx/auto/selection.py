"""Choosing a blend of candidates, on rows from which the reported score's rows have already been set aside.

1. Every candidate is fitted on the first fold, in the portfolio's order. Boosting stops early on that fold's test rows.
2. A candidate is dropped if it is clearly worse than the best there, and a blend on that fold has no use for it.
3. The others are fitted on further folds, as many as hold enough rows between them. A large table needs no more.
4. The blend's weights are those with the least loss on the out-of-fold outputs.

Only step 1 looks at the clock, and the later steps depend on nothing but the number of candidates that it tried.
"""

import math
import time
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from dmlx import engine
from dmlx.auto.blend import Blender, Truth
from dmlx.auto.portfolio import SHARED_PARAMETERS, Candidate
from dmlx.data.dataset import Inputs
from dmlx.data.records import stored
from dmlx.errors import CapacityError, DmlxError, ParameterError, RunError
from dmlx.models.base import Classifier
from dmlx.models.ensemble.out_of_fold import FoldedInputs, fit_copy
from dmlx.models.trees.boosting.model import BoostedModel, WithValidation
from dmlx.models.validation_rows import with_known_classes

_REFIT_COST = 2.0  # of the fits on all the rows, in fits on a fold for each candidate that was tried


@stored
class CandidateOutcome(NamedTuple):
    """A row of the leaderboard. A loss is the log loss or the RMSE, and NaN if the candidate did not get that far."""

    name: str
    model: str
    first_fold: float = math.nan
    out_of_fold: float = math.nan
    weight: float = 0.0
    note: str = ""


class _FoldFit(NamedTuple):
    """A candidate's model on one fold, or the reason why it has none."""

    model: Any = None
    n_rows: int = 0
    refusal: str | None = None


class Member(NamedTuple):
    """A candidate that has a weight in the blend."""

    weight: float
    fold_models: list[Any]  # the latest first, if the folds are in time
    for_all_rows: Any  # unfitted


class Selection:
    """The steps of a choice among `candidates`, on the `folds` of `rows` that have these numbers, in that order.

    Attributes
    ----------
    outcomes : dict of str to CandidateOutcome
        What has become of each candidate, in the portfolio's order.
    n_tried : int
        The number of candidates that the first step reached.
    blend_loss : float
        The blend's out-of-fold loss.
    """

    def __init__(self, candidates: list[Candidate], rows: FoldedInputs, folds: list[int], truth: Truth) -> None:
        self._candidates = {candidate.name: candidate for candidate in candidates}
        self._rows = rows
        self._folds = folds
        self._truth = truth
        self._fits: dict[str, list[_FoldFit]] = {}  # of the candidates that remain, in the order of `folds`
        self.outcomes = {
            name: CandidateOutcome(name, type(model).__name__, note="not tried") for name, model, _ in candidates
        }
        self.n_tried = 0
        self.blend_loss = math.nan

    def try_on_first_fold(self, max_candidates: int | None, deadline: float | None) -> None:
        """Fit the first candidates. With a `deadline`, stop once another would not leave time for the later steps."""
        names = list(self._candidates)[:max_candidates]
        started = time.monotonic()
        for batch in [names] if deadline is None else [[name] for name in names]:
            if deadline is not None and self._fits:
                now = time.monotonic()
                each = (now - started) / self.n_tried
                if now + each + (self.n_tried + 1) * each * (len(self._folds) - 1 + _REFIT_COST) > deadline:
                    break
            self.n_tried += len(batch)
            self._fit(batch, self._folds[:1])

    def blend(self, n_rows: int, slowing: int) -> dict[str, Member]:
        """Take the remaining steps, and return the blend's members.

        Their final fits will have `n_rows` rows, and boosting's will take `slowing` times as many smaller steps.
        """
        blender = self._blender()
        self._record("first_fold", blender)
        weights = blender.weights()
        if len(self._folds) > 1:
            for name in list(compress(self._fits, blender.are_clearly_worse() & (weights == 0))):
                self._leave_out(name, "dropped after the first fold")
            self._fit(list(self._fits), self._folds[1:])
            blender = self._blender()
            weights = blender.weights()
        self._record("out_of_fold", blender)
        self.blend_loss = self._as_reported(blender.loss(weights / weights.sum())[0])

        members = {}
        for (name, fits), weight in zip(self._fits.items(), weights.tolist(), strict=True):
            self.outcomes[name] = self.outcomes[name]._replace(weight=weight, note="" if weight else "adds too little")
            if weight:
                final = _for_all_rows(self._candidates[name].model, fits, n_rows, slowing)
                members[name] = Member(weight, [fit.model for fit in fits], final)
        return members

    def _fit(self, names: list[str], folds: list[int]) -> None:
        """Fit candidates on more folds, and leave out any that is refused."""
        for name in names:
            if refusal := self._candidates[name].refusal:
                self._leave_out(name, f"skipped: {refusal}")
        if not (names := [name for name in names if not self._candidates[name].refusal]):
            return
        by_fold = self._rows.fit([self._candidates[name] for name in names], folds, _fit_candidate)
        for name, fits in zip(names, zip(*by_fold.values(), strict=True), strict=True):
            self._fits.setdefault(name, []).extend(fits)
            if refusal := next((fit.refusal for fit in fits if fit.refusal), None):
                self._leave_out(name, f"skipped: {refusal}")

    def _leave_out(self, name: str, note: str) -> None:
        self._fits.pop(name, None)
        self.outcomes[name] = self.outcomes[name]._replace(note=note)

    def _blender(self) -> Blender:
        if not self._fits:
            first = next(iter(self.outcomes.values()))
            raise DmlxError(f"No candidate can be fitted on the folds of this table. {first.name} was {first.note}")
        by_fold = zip(self._folds, zip(*self._fits.values(), strict=True), strict=False)
        with engine.span("blend"):
            models = {fold: [fit.model for fit in fits] for fold, fits in by_fold}
            return Blender(self._rows, models, self._truth)

    def _record(self, field: str, blender: Blender) -> None:
        for name, loss in zip(self._fits, blender.losses, strict=True):
            change: dict[str, Any] = {field: self._as_reported(loss)}
            self.outcomes[name] = self.outcomes[name]._replace(**change)

    def _as_reported(self, loss: float) -> float:
        return float(loss) if self._truth.roles.classes is not None else self._truth.target_unit * math.sqrt(loss)


def _fit_candidate(candidate: Candidate, train: Inputs, test: Inputs) -> _FoldFit:
    """Fit a model on one fold. A lack of memory is an error, since skipping would make the result depend on it."""
    model = candidate.model
    try:
        if isinstance(model, BoostedModel):
            validation = with_known_classes(test, train) if isinstance(model, Classifier) else test
            train = WithValidation(**vars(train), validation=validation)
        with engine.span(candidate.name):
            return _FoldFit(fit_copy(model, train), len(train.table))
    except (RunError, CapacityError):
        raise
    except DmlxError as error:
        if isinstance(error, ParameterError) and error.parameter in SHARED_PARAMETERS:  # the user's mistake
            raise
        return _FoldFit(refusal=str(error))


def _for_all_rows(model: Any, fits: list[_FoldFit], n_rows: int, slowing: int) -> Any:
    """Return `model` for its final fit. Boosting keeps the folds' settings, and takes more rounds for more rows."""
    if not isinstance(model, BoostedModel):
        return model
    n_rounds = np.mean([fit.model.n_estimators_ * math.sqrt(n_rows / fit.n_rows) for fit in fits])
    final = clone(model).set_params(**fits[0].model.chosen_params_)
    return final.set_params(n_estimators=math.ceil(slowing * n_rounds), learning_rate=final.learning_rate / slowing)
