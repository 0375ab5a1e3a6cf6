"""What ``dmlx auto`` runs: a pipeline of one automatic model, which reports its own held-out scores.

Its `data` section is the one that ``dmlx init`` would write. The run is an ordinary one, but that the model is not
cross-validated, and that the folder also gets the pipeline file of the chosen blend.
"""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

from sklearn.base import clone

from dmlx import engine
from dmlx.errors import DmlxError, without_credentials
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.pipeline.advice.draft import Draft
from dmlx.pipeline.advice.draft_text import comment_lines, draft_text
from dmlx.pipeline.api import file_of
from dmlx.pipeline.data_section import data_paths
from dmlx.pipeline.file import Document, PipelineFile
from dmlx.pipeline.findings import ModelOutcome
from dmlx.pipeline.folder import RunFolder
from dmlx.pipeline.preparation import Run
from dmlx.pipeline.saved_model import model_to_save
from dmlx.pipeline.sources import is_local
from dmlx.pipeline.traits import traits_of
from dmlx.plots.specs import Listing
from dmlx.report.page import Section
from dmlx.report.sections import as_yaml

MODEL = "auto"
CHOSEN_PIPELINE = "pipeline.yaml"
_CHOICE_NOTE = (
    "The model is a weighted blend of candidates. They are ranked by their error, so lower is better, and a blank "
    "means that it was not measured. These errors guided the choice, so they are optimistic. The scores above are fair."
)


def auto_pipeline(
    draft: Draft,
    path: str,
    data: Mapping[str, Any],
    time_column: str | None,
    options: Mapping[str, Any],
    settings: Sequence[str],
) -> PipelineFile:
    """Return the pipeline for a draft of the table at `path`.

    `data` has further keys of that section, of which `drop` adds to the draft's. `options` are the model's parameters,
    and `settings` are those of ``--set``. A key or an option whose value is None is left out.
    """
    values = Document.read("the draft", draft_text(draft, f"Predicting {draft.target.name}", path).encode()).values
    values["data"] |= _given(data) | {
        "path": os.path.abspath(os.path.expanduser(path)) if is_local(path) else path,
        "drop": [*values["data"]["drop"], *(data.get("drop") or ())],
    }
    values["models"] = {MODEL: {"type": "AutoClassifier" if draft.n_classes else "AutoRegressor"} | _given(options)}
    values["evaluate"]["metrics"] += ["log_loss"] if draft.n_classes else []
    if time_column is not None:
        values["evaluate"]["cv"] = {"type": "TimeSeriesSplit", "column": time_column}
    elif data.get("groups") is not None:
        values["evaluate"]["cv"] = 3  # the fewest groups that an automatic model takes
    file = file_of(values, settings, "dmlx auto")
    spec = file.spec
    if (
        list(spec.models) != [MODEL]
        or spec.models[MODEL].type != values["models"][MODEL]["type"]
        or spec.diagnostics
        or spec.evaluate.predictions
    ):
        raise DmlxError(
            f"dmlx auto takes no other models, diagnostics or predictions. Add them to its {CHOSEN_PIPELINE}."
        )
    return file


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


@dataclass(frozen=True, repr=False, eq=False)
class _AutoScores(CrossValidation):
    """An automatic model's own scores, as a run's findings take them: those of a single fold."""

    _validation: Any = field(default=None, kw_only=True)
    n_rows: int = field(default=0, kw_only=True)
    are_latest: bool = field(default=False, kw_only=True)

    @property
    def n_folds(self) -> int:
        return 1

    @property
    def folds_description(self) -> str:
        rows = f"the latest {self.n_rows:,} rows" if self.are_latest else f"{self.n_rows:,} held-out rows"
        return f"{rows}, which played no part in the choice. The saved model was then fitted on all the rows"

    @property
    def periods(self) -> None:
        return None

    @property
    def title(self) -> str:
        return f"Scores on held-out rows{self._interval_note}"


def run_auto_model(draft: Draft, run: Run, name: str, folder: RunFolder) -> ModelOutcome:
    """Fit and save the automatic model, and write the pipeline that it chose. This is a run's step for one model."""
    spec = run.file.spec
    setup = run.models[name]
    started = time.perf_counter()
    reporting = {
        "scoring": spec.evaluate.metrics,
        **spec.evaluate.model_dump(include={"n_resamples", "confidence_level"}),
    }
    with engine.span(name), run.file.blaming("models", name):
        model: Any = clone(setup.model).set_params(**reporting).fit_inputs(setup.training)
        folder.save_model(f"models/{name}.dmlx", model_to_save(run, setup, model))
        scores = _AutoScores(
            **vars(model.evaluation_),
            estimators=[],
            _models=(),
            n_rows=model.n_held_out_,
            are_latest=setup.training.in_time or getattr(model.cv, "in_time", False),
        )
        for metric, row in scores.summary.iterrows():
            engine.report_score(str(metric), row["mean"], row.get("low"), row.get("high"))
        traits = traits_of(model, setup, spec)
    folder.write(CHOSEN_PIPELINE, _chosen_text(draft, run, model))
    if model.n_candidates_ < min(len(model.outcomes_), model.max_candidates or len(model.outcomes_)):
        engine.report_note(
            f"The time limit ended the search. --max-candidates {model.n_candidates_} repeats this result."
        )
    seconds = {"fit": round(time.perf_counter() - started, 3)}
    leaderboard, choice, _, *report_items = model.report_items()  # the report has the held-out scores already
    section = Section("How the model was chosen", _CHOICE_NOTE, [_in_words(leaderboard), choice])
    return ModelOutcome(scores, report_items, leaderboard.frame, {}, seconds, traits, [section])


def _in_words(leaderboard: Listing) -> Listing:
    frame = leaderboard.frame if leaderboard.frame["note"].any() else leaderboard.frame.drop(columns="note")
    return Listing(
        leaderboard.title, frame.rename(columns={"weight": "weight in blend", "first_fold": "in first fold"})
    )


def _chosen_text(draft: Draft, run: Run, model: Any) -> str:
    """Return the pipeline file that fits the chosen blend again, without any search."""
    spec = run.file.spec
    values = spec.model_dump(exclude_defaults=True)
    values["data"]["path"] = [
        without_credentials(os.path.abspath(path) if is_local(path) else path) for path in data_paths(run.file)
    ]
    values["models"] = {"chosen": _changed_params(model.best_estimator_)}
    notes = [
        f"Written by dmlx auto, with effort {model.effort!r}, after {model.n_candidates_} of {len(model.outcomes_)} "
        "candidates. `dmlx run FILE` fits the same blend again. Its cross-validated scores are a little optimistic, "
        "since these rows chose the blend.",
        *(
            f"{concern.column!r} is dropped. {concern.reason}"
            for concern in draft.dropped
            if concern.column in spec.data.drop
        ),
    ]
    return "".join(f"{line}\n" for note in notes for line in comment_lines(0, note)) + as_yaml(values)


def _changed_params(model: Any) -> dict[str, Any]:
    """Return a model as a pipeline file's mapping, with its seed and the parameters that differ from their defaults."""
    defaults = signature(type(model)).parameters
    params = model.get_params(deep=False)
    changed = {
        name: value for name, value in params.items() if name == "random_state" or value != defaults[name].default
    }
    if "estimators" in changed:
        changed["estimators"] = {name: _changed_params(member) for name, member in model.estimators}
    return {"type": type(model).__name__} | changed
