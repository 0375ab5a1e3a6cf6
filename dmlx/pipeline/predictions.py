"""A run's out-of-fold predictions, which ``evaluate.predictions`` asks for."""

from dataclasses import replace

from dmlx.data.embeddings import embeddings_among
from dmlx.data.table import Table
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.evaluation.trials import FoldRunner
from dmlx.pipeline.estimators import ModelSetup
from dmlx.pipeline.preparation import Run


def out_of_fold_table(run: Run, setup: ModelSetup, validation: CrossValidation) -> Table:
    """Return the kept columns, the time, the groups and the target, and then the fold and the predictions.

    The models never see a kept column such as an id. Folds depend on the rows alone, so they are cut again on a table
    that has it.
    """
    spec = run.file.spec
    assert spec.evaluate.predictions
    roles = [getattr(setup.cv, "column", None), setup.inputs.groups, setup.inputs.target]
    kept = [name for name in dict.fromkeys([*spec.evaluate.predictions.keep, *roles]) if name is not None]
    read = setup.inputs.table.columns
    needed = {*kept, *read, *embeddings_among(read)}
    inputs = replace(setup.inputs, table=run.table.select([name for name in run.table.columns if name in needed]))
    folds = FoldRunner.of(setup.model, inputs, setup.cv, spec.seed)
    predictions = replace(validation, _validation=folds).predictions
    assert isinstance(predictions, Table)
    return predictions.select([*kept, *predictions.columns[len(inputs.table.columns) :]])
