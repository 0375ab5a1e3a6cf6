"""Text, ids, times and boosting's trial fits give the same bytes without memory for the rows, and when resumed."""

import dask
import pytest
from sklearn.base import clone

import dmlx
from tests.contract.families.features import with_text
from tests.helpers import interrupted, model_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [dmlx.GradientBoostingRegressor(learning_rate=1.0, max_depth=2), dmlx.LinearRegression()], ids=str
)
def test_same_bytes_without_memory_and_when_resumed(model, tune):
    tune(max_block_rows=1024, max_small_job_cells=0, job_memory_share=0, max_solver_task_bytes=0)
    rows = with_text(2000, 0)

    def fitted_bytes():
        return model_bytes(clone(model).fit(rows, "amount"))

    expected = fitted_bytes()
    with dask.config.set({"dmlx.memory-for-rows": 0}):
        assert fitted_bytes() == expected
    for n_entries in (1, 6):
        assert interrupted(fitted_bytes, n_entries) == expected
