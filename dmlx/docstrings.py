"""Descriptions of parameters that many public classes and functions share, so that each is written once."""

import re
from collections.abc import Callable
from inspect import cleandoc
from textwrap import indent
from typing import TypeVar

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"^( *)\$(\w+)$", re.MULTILINE)

_COMMON = {
    "X": """
        X : table
            A `Table`, a path, a DataFrame, an array, or anything else that `dmlx.as_table` takes. Every column that no
            other argument names is a feature.
        """,
    "y": """
        y : str or array-like
            The target: the name of a column of `X`, or an array beside in-memory `X`.
        """,
    "sample_weight": """
        sample_weight : str or array-like, optional
            Each row's weight: the name of a column, or an array beside in-memory data. Weights act as counts.
        """,
    "groups": """
        groups : str or array-like, optional
            Says which rows belong together, such as a customer's. Splits and resamples keep each group whole.
        """,
    "categorical_features": """
        categorical_features : list of str or int, optional
            The names or positions of numeric columns whose values are categories, and of texts that are no free text.
        """,
    "offset": """
        offset : str or int, optional
            The name or position of a column that is no feature, and is added to each row's raw score. Under a log link
            that is ln(exposure). Prediction needs the column too.
        """,
    "generated_features": """
        text_features : list of str or int, optional
            The names or positions of the columns that hold free text. By default they are recognised from their values.
        generate_features : bool, default True
            Whether to make features from dates, free text and categories of many levels. False takes the columns as
            they are, and all text as categories.
        """,
    "class_weight": """
        class_weight : dict or "balanced", optional
            A factor on the weight of each class's rows. "balanced" gives every class the same total weight.
        """,
    "random_state": """
        random_state : int or None, default 0
            The seed of every random choice. None means 0. A seed gives the same result on any cluster.
        """,
    "n_jobs": """
        n_jobs : int, optional
            The most threads to use in this process. None and -1 mean all. It changes no result, and limits no cluster.
        """,
    "storage_options": """
        storage_options : dict, optional
            Options for the fsspec file system of a URL, such as credentials.
        """,
}


def fill_docstring(**texts: str) -> Callable[[T], T]:
    """Return a decorator that replaces each docstring line of the form ``$name`` with the text of that name.

    `texts` are those that one family of models shares. They add to the common ones above, or replace them.
    """
    known = _COMMON | texts

    def decorate(documented: T) -> T:
        if documented.__doc__:  # ``python -OO`` drops docstrings
            documented.__doc__ = _PLACEHOLDER.sub(
                lambda line: indent(cleandoc(known[line[2]]), line[1]), documented.__doc__
            )
        return documented

    return decorate
