"""Every file in pipelines/ runs, on a part of its rows, and can be resumed. tests/cli runs the main job whole."""

import json
from pathlib import Path

import pytest

import dmlx
from dmlx.pipeline import folder, preparation, runner

EXAMPLES = sorted((Path(__file__).parents[2] / "pipelines").glob("*.yaml"))
QUICK = {"regression", "delays-by-carrier", "clustering"}
FEW_ROWS = {"sample:flights": "flight % 16 = 1", "sample:ratings": '"user" < 150'}


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=() if path.stem in QUICK else pytest.mark.slow) for path in EXAMPLES],
)
def test_an_example_runs(path, tmp_path, monkeypatch):
    spec = preparation.prepare(path).file.spec
    few = f"({spec.data.filter or 'true'}) AND {FEW_ROWS[spec.data.path[0]]}"
    run = preparation.prepare(path, [f"data.filter={few}", "evaluate.cv=2", "evaluate.n_resamples=50"])
    with monkeypatch.context() as patch:
        patch.setattr(runner, "render", lambda report: "")
        with pytest.raises(Killed), folder.opened(run, tmp_path) as destination:
            runner.execute(run, destination)
            raise Killed
    (before,) = (found.read_text() for found in tmp_path.rglob("metrics.json"))

    with folder.opened(run, tmp_path, resume=True) as destination:
        runner.execute(run, destination)
    assert (tmp_path / "metrics.json").read_text() == before
    metrics, page = json.loads(before), (tmp_path / "report.html").read_text()
    assert (list(metrics["models"]), list(metrics["bootstrap"])) == (list(spec.models), list(spec.bootstrap))
    for name, found in metrics["models"].items():
        assert name in page
        assert found["scores"] and None not in [score["mean"] for score in found["scores"].values()]
        assert dmlx.load(tmp_path / "models" / f"{name}.dmlx").n_features_in_
