"""`dmlx.explain`."""

from collections.abc import Mapping, Sequence
from typing import Any

from dmlx.data.table import Table
from dmlx.explanations.outputs import Explained
from dmlx.models.inference import prediction_table
from dmlx.models.pipeline import as_own
from dmlx.models.predict import fill_prediction_docstring
from dmlx.models.replay import replayed


@fill_prediction_docstring
def explain(
    model: Any,
    X: Any,
    keep: str | Sequence[str] = (),
    *,
    pos_label: Any = None,
    tables: Mapping[str, Any] | None = None,
) -> Table:
    """Return a lazy table of SHAP values: how much each column moves each row's raw score from the base value.

    The raw score is the `decision_function` of a model that has one, the logarithm of the prediction under a log link,
    and otherwise the prediction or the probability. The values are exact for trees, forests, boosting, linear models
    and RBF kernel models. Bagging, voting and the automatic models average their members' values. Those of a member
    whose raw score is a logarithm or log-odds are rescaled first, so they add up exactly but are approximate.

    Parameters
    ----------
    $model_and_X
    keep : str or list of str, optional
        Columns of `X` to copy into the result, such as an id.
    pos_label : label, optional
        The class whose score is explained. Of two, it is by default the model's positive class or else the second. Of
        more, it is each row's predicted class, which the column ``explained_class`` then names.
    $tables

    Returns
    -------
    Table
        A row for each row of `X`, in the same order: the `keep` columns, ``base_value``, and ``shap_<column>`` for each
        column that the model reads. The base value and the SHAP values add up to the raw score.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> homes = pd.DataFrame({"rooms": [1, 3, 1, 3], "garden": [0, 0, 1, 1], "price": [100, 300, 140, 340]})
    >>> model = dmlx.DecisionTreeRegressor().fit(homes, "price")
    >>> dmlx.explain(model, homes[:2]).to_pandas().round(1)
       base_value  shap_rooms  shap_garden
    0       220.0      -100.0        -20.0
    1       220.0       100.0        -20.0
    """
    prepared = replayed(as_own(model, "explain"), X, tables, keep)
    explained = Explained(prepared.model, pos_label)
    return prepared.with_kept_names(prediction_table(explained, prepared.rows, list(prepared.kept.values())))
