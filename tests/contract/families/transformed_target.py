import pyarrow.compute as pc

import dmlx
from tests.contract.cases import Case
from tests.helpers import FEATURES, mixed_table


def positive_rows(n_rows, seed):
    rows = mixed_table(n_rows, seed)
    return rows.select(FEATURES).append_column("amount", pc.abs(rows["amount"]))


CASES = [
    Case(dmlx.TransformedTargetRegressor(), "unchanged", weights_repeat_rows=True),
    # scikit-learn's checks have negative targets.
    Case(dmlx.TransformedTargetRegressor(func="log1p"), make_rows=positive_rows, sklearn_checks=False),
]
