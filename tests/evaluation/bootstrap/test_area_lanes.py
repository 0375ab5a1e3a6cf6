"""With many classes, the areas of many replicates are scanned at once."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as peer

from dmlx import engine
from dmlx.evaluation.bootstrap.draws import replicate_counts
from dmlx.evaluation.bootstrap.scores import sorted_scores
from dmlx.evaluation.scorer import Resampling
from dmlx.metrics.catalogue import Scored
from dmlx.metrics.measure import ScoringTask

N = 400
CLASSES = 9


@pytest.mark.parametrize("decimals", [1, 6])
def test_each_replicate_has_the_areas_of_its_counts(tune, decimals):
    rng = np.random.default_rng(0)
    truth = np.arange(N) % CLASSES
    is_class = truth[:, None] == np.arange(CLASSES)
    scores = (rng.random((N, CLASSES)) + is_class / 2).round(decimals)
    weights = rng.integers(0, 8, N) / 3
    blocks = engine.Blocks.of([Scored(truth, truth, scores, weights, np.arange(N))])
    task = ScoringTask(("roc_auc", "average_precision"), pa.array(range(CLASSES)))
    draws = Resampling(10).draws(N)
    areas = sorted_scores(blocks, task, draws, N)[:, 0]
    for replicate in (0, 7):
        drawn = weights * replicate_counts(np.arange(N), draws, replicate)
        functions = (peer.roc_auc_score, peer.average_precision_score)
        assert_allclose(areas[replicate], [area(is_class, scores, sample_weight=drawn) for area in functions])
    tune(max_local_rank_values=5 * N)  # four classes at a time, and the last alone
    assert_array_equal(sorted_scores(blocks, task, draws, N)[:, 0], areas)
