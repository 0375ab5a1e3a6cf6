import io
import json
import zipfile

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.tree import DecisionTreeClassifier

import dmlx
from tests.helpers import FEATURES, mixed_table, model_bytes

ROWS = mixed_table(2000).select([*FEATURES, "label"])


@pytest.fixture(scope="module")
def forest():
    return dmlx.RandomForestClassifier(2, class_weight={"low": 2.0}).fit(ROWS, "label")


def rewritten(forest, path, change):
    """Save `forest` with ``change(index, arrays)`` applied."""
    with zipfile.ZipFile(io.BytesIO(model_bytes(forest))) as archive:
        index = json.loads(archive.read("model.json"))
        arrays = [np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()[1:]]
    change(index, arrays)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.json", json.dumps(index))
        for number, array in enumerate(arrays):
            with archive.open(f"arrays/{number}.npy", "w") as member:
                np.save(member, array)
    return path


def test_parameters_and_figures_return_but_per_row_results_do_not(forest, tmp_path):
    loaded = dmlx.load(rewritten(forest, tmp_path / "model", lambda index, arrays: None))
    assert loaded.get_params() == forest.get_params()
    assert (loaded.oob_score_, loaded.classes_.tolist()) == (forest.oob_score_, ["high", "low", "mid"])
    assert not hasattr(loaded, "oob_decision_function_")


def test_nothing_is_replaced_unless_asked(forest, tmp_path):
    (path := tmp_path / "model.dmlx").write_text("earlier")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dmlx.save(forest, path)
    assert path.read_text() == "earlier"
    dmlx.save(forest, path, overwrite=True)
    assert path.read_bytes() == model_bytes(forest)


def test_a_failed_write_leaves_the_earlier_file(forest, tmp_path, monkeypatch):
    def fail(*args, **options):
        raise OSError("disk full")

    (path := tmp_path / "model.dmlx").write_text("earlier")
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(dmlx.DmlxError, match="disk full"):
        dmlx.save(forest, path, overwrite=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.dmlx", "earlier")]


def test_only_fitted_dmlx_models_are_saved(tmp_path):
    with pytest.raises(NotFittedError):
        dmlx.save(dmlx.DecisionTreeClassifier(), tmp_path / "model")
    with pytest.raises(dmlx.DmlxError, match="sklearn"):
        dmlx.save(DecisionTreeClassifier().fit([[0], [1]], [0, 1]), tmp_path / "model")


def first_nodes(index):
    return index["model"]["state"]["trees_"][0]["fields"]["nodes"]["array"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda index, arrays: index.update(version=99), "newer dmlx"),
        (lambda index, arrays: index["model"].update(estimator="os.system"), "no estimator"),
        (lambda index, arrays: index["model"].update(state={}), "damaged"),
        (lambda index, arrays: arrays.insert(0, np.array([print], object)), "allow_pickle"),
        (lambda index, arrays: arrays[first_nodes(index)].put(0, 0), "malformed"),
        (lambda index, arrays: arrays[first_nodes(index)].put(0, 2**61), "malformed"),
        (lambda index, arrays: index["model"]["state"]["labels_"]["values"].pop(), "malformed"),
    ],
)
def test_a_doctored_file_is_refused(forest, tmp_path, change, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.load(rewritten(forest, tmp_path / "model", change))


def test_a_damaged_file_is_refused(forest, tmp_path):
    content = model_bytes(forest)
    middle = content.rindex(b"NUMPY") + 140
    for damaged in (b"", content[:-50], content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]):
        (tmp_path / "model").write_bytes(damaged)
        with pytest.raises(dmlx.DmlxError, match="damaged"):
            dmlx.load(tmp_path / "model")
