"""The model files that every release must read: one for each estimator, with rows and what the model made of them.

``python -m tests.models.kept_files`` writes those that are missing for the current format. It replaces none.
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx import engine
from dmlx.evaluation.search import Search
from dmlx.persistence.model_file import FORMAT_VERSION

EXPECTED = "expected: "
_TRAINING_ROWS, _KEPT_ROWS = 200, 30


def kept_files():
    return sorted(Path(__file__).parent.glob("format_*/*.dmlx"))


def outputs(model, rows):
    """What a user gets from `model`, as one Arrow table with a row for each of `rows`."""
    if hasattr(model, "predict") or hasattr(model, "kneighbors"):
        return dmlx.predict(model, rows).to_arrow()
    return model.transform(rows)


def _fit_as_if_large(model, rows):
    """A recommender of many ratings keeps them in another record."""
    with engine.tuning.override(max_collected_ratings=0, ratings_per_model_part=20):
        return model.fit(rows, "rating")


def _cases():
    from tests.contract.cases import Case, all_cases
    from tests.contract.families.recommend import ratings

    steps = dmlx.SimpleImputer(), dmlx.StandardScaler(), dmlx.OneHotEncoder(), dmlx.LogisticRegression()
    bagged = dmlx.BaggingRegressor(make_pipeline(dmlx.StandardScaler(), dmlx.LinearRegression()), 2)
    derived = make_pipeline(dmlx.Derive({"size": "ln(size + 10)"}), dmlx.LogisticRegression())
    cases = [*all_cases(), Case(make_pipeline(*steps)), Case(derived, "derived"), Case(bagged, "of-pipelines")]
    cases.append(Case(dmlx.ItemBasedRecommender(10), "spread", make_rows=ratings, fit=_fit_as_if_large))
    return [case for case in cases if not isinstance(case.model, Search)]  # a search saves its best model


def write_missing():
    folder = Path(__file__).with_name(f"format_{FORMAT_VERSION}")
    for case in _cases():
        if not (path := folder / f"{case.name}.dmlx").exists():
            model, rows = case.fitted(case.rows(_TRAINING_ROWS)), case.rows(_TRAINING_ROWS, seed=1)[:_KEPT_ROWS]
            expected = outputs(model, rows)
            names = [*rows.column_names, *(EXPECTED + name for name in expected.column_names)]
            dmlx.save(model, path)
            both = pa.table([*rows.columns, *expected.columns], names)
            pq.write_table(both, path.with_suffix(".parquet"), write_statistics=False, use_dictionary=False)
            print(f"Wrote {path}")


def rows_and_expected(path):
    both = pq.read_table(path.with_suffix(".parquet"))
    names = [name for name in both.column_names if name.startswith(EXPECTED)]
    return both.drop_columns(names), both.select(names).rename_columns([name.removeprefix(EXPECTED) for name in names])


if __name__ == "__main__":
    write_missing()
