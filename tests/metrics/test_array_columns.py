"""Plain arrays skip the table, and must give its very scores and errors."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics as peer

import dmlx
from dmlx import metrics

N = 1000


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", [np.int8, np.float32, np.int64])
def test_arrays_score_as_a_table_does(tune, is_weighted, kind):
    tune(max_block_rows=128)
    rng = np.random.default_rng(0)
    labels = rng.choice([-100, 3, 4, 100], N).astype(kind)
    guesses = rng.choice([-100, 4, 9], N)
    shares = rng.random(N).round(2).astype(np.float32)
    weights = rng.integers(0, 3, N) / 3 if is_weighted else None
    for name, truth, output, options in [
        ("f1_score", labels, guesses, {"average": "weighted"}),
        ("average_precision_score", (labels > 3).astype(kind), shares, {}),
        ("r2_score", labels, shares, {}),
        ("mean_absolute_error", labels, shares, {}),
    ]:
        score = getattr(metrics, name)(truth, output, sample_weight=weights, **options)
        assert score == getattr(metrics, name)(pa.array(truth), pa.array(output), sample_weight=weights, **options)
        assert score == pytest.approx(getattr(peer, name)(truth, output, sample_weight=weights, **options), abs=1e-5)


def test_a_bad_value_in_an_array_is_named_by_its_row(tune):
    tune(max_block_rows=128)
    values = np.ones(N)
    with pytest.raises(dmlx.DmlxError, match="infinite in row 700"):
        metrics.mean_squared_error(values, np.where(np.arange(N) == 700, np.inf, 1))
    with pytest.raises(dmlx.DmlxError, match="negative in row 3"):
        metrics.accuracy_score(values, values, sample_weight=np.where(np.arange(N) == 3, -1, 1))
    with pytest.raises(dmlx.DmlxError, match="continuous"):
        metrics.accuracy_score(values / 2, values)
