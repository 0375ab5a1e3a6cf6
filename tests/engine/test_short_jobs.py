"""Short jobs stay in the driver, and give what the cluster gives."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream
from sklearn.pipeline import make_pipeline

import dmlx
from tests.helpers import model_bytes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.standard_normal((2000, 4)), columns=list("abcd"))
    return rows.assign(y=(rows["a"] + rows["b"] > 0).astype(int))


@pytest.fixture(scope="module")
def path(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("short") / "rows.parquet"
    frame.to_parquet(path)
    return path


@pytest.fixture
def count_tasks(cluster, tune):
    """Return a job's result, and the number of tasks that it ran on the workers."""
    tune(short_jobs_leave_cluster=True)

    def count(job):
        with get_task_stream() as stream:
            result = job()
        return result, len(stream.data)

    return count


def fitted(model):
    return lambda table: model_bytes(model.fit(table, "y"))


JOBS = {
    "tree": fitted(dmlx.DecisionTreeClassifier()),
    "boosting": fitted(dmlx.GradientBoostingClassifier(5)),
    "k-means": fitted(dmlx.KMeans(3)),
    "search": fitted(dmlx.GridSearchCV(dmlx.LogisticRegression(), {"C": [0.1, 1]}, cv=2)),
    "pipeline": lambda table: make_pipeline(dmlx.StandardScaler(), dmlx.LinearSVC()).fit(table, "y").score(table, "y"),
    "transform": lambda table: dmlx.StandardScaler().fit_transform(table.filter("a > 0")).to_arrow(),
    "predict": lambda table: np.asarray(dmlx.LinearRegression().fit(table, "y").predict(table)).tolist(),
    "neighbours": lambda table: dmlx.KNeighborsClassifier().fit(table, "y").predict(table).compute().tolist(),
    "metric": lambda table: dmlx.metrics.roc_auc_score("y", "a", data=table),
    "folds": lambda table: dmlx.cross_validate(dmlx.LogisticRegression(), table, "y", cv=2).summary.to_csv(),
    "evaluate": lambda table: dmlx.evaluate(dmlx.LogisticRegression().fit(table, "y"), table, "y").summary.to_csv(),
    "bootstrap": lambda table: dmlx.bootstrap(table, dmlx.stats.mean("a")).standard_error,
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_short_job_runs_no_task_and_gives_the_clusters_result(job, path, count_tasks, tune):
    result, n_tasks = count_tasks(lambda: job(dmlx.read_parquet(path)))
    assert n_tasks == 0
    tune(max_short_job_seconds=-1)
    expected, n_tasks = count_tasks(lambda: job(dmlx.read_parquet(path)))
    assert n_tasks > 0
    assert result == expected


@pytest.mark.parametrize(
    "model",
    [
        dmlx.RandomForestClassifier(800, oob_score=False),
        dmlx.GridSearchCV(dmlx.DecisionTreeClassifier(), {"min_samples_leaf": list(range(1, 21))}, refit=False),
    ],
)
def test_much_work_on_a_small_table_uses_the_cluster(model, path, count_tasks, tune):
    tune(max_small_job_cells=0)  # so that each fold is a fit in the driver, and short by itself
    assert count_tasks(lambda: model.fit(path, "y"))[1] > 0


def test_free_text_uses_the_cluster(frame, count_tasks, tmp_path):
    def n_tasks(rows):
        return count_tasks(lambda: dmlx.LinearRegression(generate_features=False).fit(rows, "y"))[1]

    texts = pd.concat([frame] * 5).assign(text=lambda rows: "many words " * 50 + rows["y"].astype(str))
    texts.to_parquet(tmp_path / "texts.parquet", use_dictionary=False)
    assert n_tasks(texts) > 0
    assert n_tasks(tmp_path / "texts.parquet") > 0
    assert n_tasks(dmlx.as_table(texts).drop("text")) == 0


def test_many_classes_use_the_cluster(frame, count_tasks):
    def n_tasks(target):
        model = dmlx.DecisionTreeClassifier(max_depth=1)
        rows = frame.assign(y=target)
        return count_tasks(lambda: dmlx.cross_validate(model, rows, "y", cv=2, scoring="accuracy", n_resamples=0))[1]

    assert n_tasks(frame["y"]) == 0
    assert n_tasks(np.arange(len(frame)) % 250) > 0
    with pytest.raises(dmlx.DmlxError, match="Unknown label type: continuous"):
        n_tasks(frame["a"])


def test_rows_on_the_workers_are_used_there(frame, path, count_tasks):
    partitions = dmlx.as_table(dd.from_pandas(frame, npartitions=2).persist())
    for table in (partitions, dmlx.read_parquet(path).cached()):
        assert count_tasks(lambda table=table: dmlx.LinearRegression().fit(table, "y"))[1] > 0
    assert count_tasks(lambda: dmlx.GradientBoostingClassifier(2).fit(path, "y", X_val=partitions))[1] > 0


def test_the_spread_plan_keeps_a_short_job_on_the_cluster(path, count_tasks):
    with dask.config.set({"dmlx.plan": "spread"}):
        assert count_tasks(lambda: dmlx.LinearRegression().fit(path, "y"))[1] > 0
