from dataclasses import replace

import numpy as np
import pyarrow as pa

import dmlx
from tests.contract.cases import Case
from tests.helpers import FEATURES, mixed_table


def features(n_rows, seed):
    return mixed_table(n_rows, seed).select(FEATURES)


def transformed(model, data):
    return dmlx.as_table(model.transform(data)).to_pandas().astype(str).to_numpy(na_value="")


CASES = [
    Case(model, make_rows=features, fit=lambda model, data, **options: model.fit(data, **options), apply=transformed)
    for model in (
        dmlx.OneHotEncoder(),
        dmlx.SimpleImputer(strategy="median", add_indicator=True),
        dmlx.StandardScaler(),
    )
]
CASES.append(
    replace(
        CASES[0],
        model=dmlx.Derive({"size": "ln(size + 10)", "is_old_red": "age > 40 AND colour = 'red'"}, drop=["age"]),
        sklearn_model=dmlx.Derive({"twice": "2 * x0"}),
    )
)


def with_ids(n_rows, seed):
    """A shop that matters, a kind that matters in combination with the shop, and an id that does not."""
    rng = np.random.default_rng(seed)
    rows = mixed_table(n_rows, seed).select([*FEATURES, "amount"])
    shop = rng.integers(0, 40, n_rows)
    kind = rng.integers(0, 8, n_rows)
    amount = rows["amount"].to_numpy() + 30 * np.sin(shop) + 20 * np.sin(shop * kind)
    columns = {"amount": amount, "shop": shop.astype(str), "kind": kind.astype(str)}
    columns["id"] = rng.integers(0, n_rows, n_rows).astype(str)
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | columns)


CASES += [
    Case(
        dmlx.TargetEncoder(),
        make_rows=lambda n_rows, seed: mixed_table(n_rows, seed).select([*FEATURES, "amount"]),
        fit=lambda model, data, **options: model.fit(data, "amount", **options),
        apply=transformed,
    ),
    Case(dmlx.GradientBoostingRegressor(5, learning_rate=0.5), "ids", make_rows=with_ids, sklearn_checks=False),
]


def with_text(n_rows, seed):
    """Besides those ids, a text and a time that matter, and a numbered id that does not."""
    rng = np.random.default_rng(seed)
    rows = with_ids(n_rows, seed)
    words = rng.integers(0, 200, (n_rows, 4))
    hours = rng.integers(0, 9000, n_rows)
    amount = rows["amount"].to_numpy() + 20 * (words < 20).sum(axis=1) + 20 * (hours % 24 < 8)
    columns = {"amount": amount, "note": [f"w{a} w{b} w{c} w{d}" for a, b, c, d in words.tolist()]}
    columns |= {"when": (3600 * hours).astype("datetime64[s]"), "number": rng.permutation(n_rows)}
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | columns)


CASES.append(
    Case(dmlx.GradientBoostingRegressor(learning_rate=0.5), "text", 20_000, make_rows=with_text, sklearn_checks=False)
)
