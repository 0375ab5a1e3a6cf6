"""The public functions that apply a fitted model, or a Pipeline of dmlx steps, to a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from sklearn.pipeline import Pipeline

from dmlx.data.inputs import as_table, has_column_names
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.models.inference import feature_table, prediction_table
from dmlx.models.pipeline import as_own
from dmlx.models.replay import replayed
from dmlx.models.unknown_categories import count_unseen

fill_prediction_docstring = fill_docstring(
    model_and_X="""
        model : estimator or Pipeline
            A fitted dmlx model, or a fitted scikit-learn Pipeline of dmlx steps.
        X : table
            Anything that `dmlx.as_table` takes. Columns are matched by name, and those that the model does not need
            are ignored. If `X` or the training data is an array, they are matched by position.
        """,
    tables="""
        tables : dict, optional
            For a model from a pipeline file with joins: each further table by its name there, as a path or anything
            that `dmlx.as_table` takes. The model repeats its steps on these and on `X`. Tables that it does not need
            are ignored.
        """,
)


@fill_prediction_docstring
def predict(model: Any, X: Any, keep: str | Sequence[str] = (), *, tables: Mapping[str, Any] | None = None) -> Table:
    """Return a lazy table of a model's predictions, with one row for each row of `X`, in the same order.

    Parameters
    ----------
    $model_and_X
    keep : str or list of str, optional
        Columns of `X` to copy into the result, such as an id.
    $tables

    Returns
    -------
    Table
        The `keep` columns, ``prediction`` and, for a classifier with probabilities, ``proba_<class>`` for each class.

    Notes
    -----
    A table has no index, so ``to_pandas()`` numbers its rows from 0. Before assigning the result to a DataFrame `X`
    that has another index, call ``set_axis(X.index)`` on it.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> homes = pd.DataFrame({"rooms": [1, 2, 3], "price": [100.0, 200.0, 300.0]})
    >>> model = dmlx.LinearRegression().fit(homes, "price")
    >>> dmlx.predict(model, pd.DataFrame({"id": ["a"], "rooms": [4]}), keep="id").to_pandas().round(1)
      id  prediction
    0  a       400.0
    """
    model = as_own(model, "predict with").delegate() if isinstance(model, Pipeline) else model
    prepared = replayed(model, X, tables, keep)
    return prepared.with_kept_names(prediction_table(prepared.model, prepared.rows, list(prepared.kept.values())))


@fill_prediction_docstring
def unseen_categories(model: Any, X: Any, *, tables: Mapping[str, Any] | None = None) -> pd.DataFrame:
    """Count the categories in `X` that a model did not see when it was fitted.

    This costs one pass over the categorical columns.

    Parameters
    ----------
    $model_and_X
    $tables

    Returns
    -------
    DataFrame
        One row for each column that has new categories: the number of `rows` that hold one, their `share` of all
        rows, and up to five `examples`.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> encoder = dmlx.OneHotEncoder().fit(pd.DataFrame({"city": ["Oslo", "Rome"]}))
    >>> dmlx.unseen_categories(encoder, pd.DataFrame({"city": ["Oslo", "Lima"]}))
            rows  share examples
    column
    city       1    0.5   [Lima]
    """
    model = as_own(model, "find the unseen categories of").delegate()
    model, X, *_ = replayed(model, X, tables)
    return count_unseen(model, feature_table(model, as_table(X), has_column_names(X)))
