import numpy as np
import pyarrow as pa

import dmlx
from tests.contract.cases import Case


def ratings(n_rows, seed):
    """Text and integer ids, with some repeated pairs."""
    rng = np.random.default_rng(seed)
    users, items = rng.integers(0, n_rows // 25, n_rows), rng.integers(0, n_rows // 40, n_rows)
    values = 3 + np.sin(users) * np.cos(items) + 0.3 * rng.standard_normal(n_rows)
    return pa.table({"user": np.char.add("u", users.astype(str)), "item": 3 * items, "rating": values})


def case(model, variant="", target="rating"):
    def fit(model, data):
        return model.fit(data, target)

    return Case(model, variant, make_rows=ratings, fit=fit, takes_weights=False, sklearn_checks=False)


CASES = [
    case(dmlx.UserBasedRecommender(10, similarity="pearson")),
    case(dmlx.ItemBasedRecommender(10), target=None),
    case(dmlx.ALSRecommender(6, max_iter=3)),
    case(dmlx.ALSRecommender(6, max_iter=3), "events", target=None),
]
