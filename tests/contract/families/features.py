from dataclasses import replace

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
