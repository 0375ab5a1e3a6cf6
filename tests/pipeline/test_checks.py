import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dmlx.engine import dry_run
from dmlx.errors import DmlxError
from dmlx.models.base import Estimator
from dmlx.pipeline.checks import review
from dmlx.pipeline.preparation import prepare

TREE, LINEAR = "{type: DecisionTreeClassifier}", "{type: LogisticRegression}"
SEARCH = "{type: GridSearchCV, estimator: %s, param_grid: {%s}}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    for name, n_rows in (("small", 100), ("large", 70_000)):
        row, noise = np.arange(n_rows), np.random.default_rng(0).standard_normal(n_rows)
        columns = {"x": noise, "y": row % 2 == 0, "amount": noise - 1, "name": row.astype(str), "row": row}
        columns |= {"wild": np.where(row == 7, np.inf, noise), "late": row >= n_rows // 2}
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    return folder


def check(folder, model, features="x", target="y", table="small", more=""):
    data = f"data: {{path: {table}.parquet, target: {target}, features: [{features}]}}"
    (folder / "p.yaml").write_text(f"{data}\nmodels:\n  m: {model}\n{more}")
    return review(prepare(folder / "p.yaml"))


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("{type: DecisionTreeClassifier, generate_features: false}", {"features": "name", "table": "large"}, "65,535"),
        (f"{{type: AdaBoostClassifier, estimator: {TREE}}}", {"features": "name", "table": "large"}, "at most 65,535"),
        ("{type: LogisticRegression, steps: [{type: OneHotEncoder}]}", {"features": "name", "table": "large"}, "makes"),
        ("{type: LogisticRegression, solver: newton}", {"features": "name", "table": "large"}, "too large a matrix"),
        ("{type: RandomForestClassifier, max_samples: 60000}", {"table": "large"}, "max_samples is 60,000"),
        (LINEAR, {"features": "wild"}, "infinity"),
        ("{type: KernelSVC}", {"features": "wild"}, "infinity"),
        ("{type: LogisticRegression, steps: [{type: SimpleImputer}]}", {"features": "wild"}, "infinity"),
        (f"{{type: BaggingClassifier, estimator: {LINEAR}}}", {"features": "wild"}, "infinity"),
        (f"{{type: AdaBoostClassifier, estimator: {LINEAR}}}", {"features": "wild"}, "infinity"),
        (f"{{type: OneVsRestClassifier, estimator: {LINEAR}}}", {"features": "wild"}, "infinity"),
        (SEARCH % (LINEAR, "C: [1, 2]"), {"features": "wild"}, "infinity"),
        (SEARCH % ("{type: KNeighborsClassifier}", "n_neighbors: [70, 75]"), {}, "Every candidate failed"),
        (SEARCH % (f"{LINEAR}, cv: 45", "C: [1]"), {}, "too few for 45"),
        ("{type: KNeighborsClassifier, n_neighbors: 90}", {}, "n_neighbors"),
        ("{type: KMeans, n_clusters: 101}", {}, "101 clusters"),
        ("{type: LogisticRegression, class_weight: {maybe: 2}}", {}, "class_weight names 'maybe'"),
        ("{type: LogisticRegression, categorical_features: [z]}", {}, "'z'"),
        ("{type: GradientBoostingClassifier, max_features: 2}", {}, "max_features is 2"),
        ("{type: GradientBoostingClassifier, max_features: 2, n_iter_no_change: 3}", {}, "max_features is 2"),
        (
            "{type: BaggingRegressor, estimator: {type: GradientBoostingRegressor, loss: poisson}}",
            {"target": "amount"},
            "Poisson",
        ),
        (LINEAR, {"target": "late", "more": "evaluate: {cv: {type: KFold, n_splits: 2, shuffle: false}}"}, "one class"),
        (LINEAR, {"more": "diagnostics: {m: {learning_curve: {train_sizes: [10, 90]}}}"}, "trains on 80 rows"),
        (
            TREE,
            {"more": "diagnostics: {m: {validation_curve: {param_name: max_features, param_range: [1, 3]}}}"},
            "max_features is 3",
        ),
        (LINEAR, {"more": "bootstrap: {b: {statistic: mean, column: wild}}"}, "infinite in row 7"),
        (LINEAR, {"more": "bootstrap: {b: {statistic: mean, column: x, groups: late, stratify: y}}"}, "one stratum"),
    ],
)
def test_check_refuses_what_a_run_would(folder, model, options, words):
    with pytest.raises(DmlxError, match=rf"(?s)p\.yaml, line \d.*{words}"):
        check(folder, model, **options)


@pytest.mark.parametrize("table", ["small", "large"])
@pytest.mark.parametrize(
    "model",
    [
        "{type: RandomForestClassifier}",
        "{type: GradientBoostingClassifier, n_iter_no_change: 3}",
        "{type: LogisticRegression, steps: [{type: StandardScaler}]}",
        f"{{type: BaggingClassifier, estimator: {{type: AdaBoostClassifier, estimator: {TREE}}}}}",
        SEARCH % ("{type: KNeighborsClassifier}", "n_neighbors: [3, 90]"),
    ],
)
def test_check_accepts_a_sound_model_and_trains_nothing(folder, model, table, monkeypatch):
    fitted, fit = set(), Estimator.fit_inputs
    monkeypatch.setattr(Estimator, "fit_inputs", lambda *given: fitted.add(type(fit(*given)).__name__))
    diagnostics = (
        "diagnostics: {m: {learning_curve: {train_sizes: [0.5]}, bias_variance: true, permutation_importance: true}}"
    )
    assert check(folder, model, table=table, more=diagnostics) == []
    assert fitted <= {"StandardScaler"}
    assert not dry_run.is_on()
