"""The narrowing search for exact quantiles."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dmlx.data.quantiles import count_cells, find_quantiles
from dmlx.data.sketch import from_keys, to_keys


@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.integers(0, 3), st.integers(0, 1)), min_size=1),
    st.sampled_from([0.125, 0.5, 0.75]),
)
def test_it_finds_numpys_weighted_quantiles_within_eight_passes(rows, level):
    values, weights, groups = map(np.array, zip(*rows, strict=True))
    order = np.argsort(groups).astype(np.uint32)
    middle = np.sum(groups == 0)
    ranges = np.array([[0, middle], [middle, len(rows)]])
    passes = []

    def make_cells(bounds):
        passes.append(bounds)
        return count_cells(bounds, to_keys(values), weights, order, ranges[bounds.groups])

    keys, _ = find_quantiles(level, 2, make_cells)
    assert len(passes) <= 8
    for group, quantile in enumerate(from_keys(keys, False)):
        repeated = np.repeat(values, weights * (groups == group))
        assert quantile == (np.quantile(repeated, level, method="inverted_cdf") if len(repeated) else 0)
