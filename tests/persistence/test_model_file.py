import io
import zipfile

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.tree import DecisionTreeClassifier

import dmlx
from tests.helpers import FEATURES, mixed_table, model_bytes
from tests.models.doctoring import packed, unpacked

ROWS = mixed_table(2000).select([*FEATURES, "label"])


@pytest.fixture(scope="module")
def forest():
    return dmlx.RandomForestClassifier(2, class_weight={"low": 2.0}).fit(ROWS, "label")


def rewritten(forest, path, change):
    """Save `forest` with ``change(index, arrays)`` applied."""
    index, arrays = unpacked(model_bytes(forest))
    change(index, arrays)
    path.write_bytes(packed(index, arrays))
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


def test_storage_options_reach_the_file_system(forest, tmp_path):
    options = {"fo": str(tmp_path), "target_protocol": "file"}
    dmlx.save(forest, "dir://models/forest.dmlx", storage_options=options)
    dmlx.to_onnx(dmlx.load("dir://models/forest.dmlx", storage_options=options), "dir://a/b", storage_options=options)
    assert (tmp_path / "models/forest.dmlx").read_bytes() == model_bytes(forest)
    assert (tmp_path / "a/b").read_bytes() == dmlx.to_onnx(forest).SerializeToString()


def test_only_fitted_dmlx_models_are_saved(tmp_path):
    with pytest.raises(NotFittedError):
        dmlx.save(dmlx.DecisionTreeClassifier(), tmp_path / "model")
    with pytest.raises(dmlx.DmlxError, match="sklearn"):
        dmlx.save(DecisionTreeClassifier().fit([[0], [1]], [0, 1]), tmp_path / "model")


def test_an_estimator_among_the_parameters_is_saved_unfitted(forest):
    given, fresh = (dmlx.BaggingClassifier(member, 1).fit(ROWS, "label") for member in (forest, clone(forest)))
    assert model_bytes(given) == model_bytes(fresh)


def state(index):
    return index["model"]["state"]


def first_nodes(index):
    return state(index)["trees_"][0]["fields"]["nodes"]["array"]


def colours(index):
    return state(index)["columns_"][FEATURES.index("colour")]["fields"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda index, arrays: index.update(version=99), "newer dmlx"),
        (lambda index, arrays: index["model"].update(estimator="os.system"), "no estimator"),
        (lambda index, arrays: index["model"].update(state={}), "damaged"),
        (lambda index, arrays: arrays.insert(0, np.array([print], object)), "allow_pickle"),
        (lambda index, arrays: arrays[first_nodes(index)].put(0, 0), "malformed"),
        (lambda index, arrays: arrays[first_nodes(index)].put(0, 2**61), "malformed"),
        (lambda index, arrays: state(index)["labels_"]["values"].pop(), "malformed"),
        (lambda index, arrays: state(index)["labels_"]["values"].reverse(), "classes are malformed"),
        (lambda index, arrays: state(index).pop("has_names_"), "no has_names_"),
        (lambda index, arrays: state(index)["trees_"].append(state(index)["trees_"][0]), "used twice"),
        (lambda index, arrays: state(index)["trees_"][0]["fields"].update(sets=[1]), "Tree.sets has the wrong type"),
        (lambda index, arrays: state(index)["columns_"].append(state(index)["columns_"][0]), "names repeat"),
        (lambda index, arrays: colours(index).update(holds="numbers"), "categories of column 'colour'"),
        (lambda index, arrays: arrays.insert(0, np.zeros(3, ">f8")), "items of type >f8"),
        (lambda index, arrays: index["model"]["params"].update(voting="loud"), "voting must be"),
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


def test_an_array_cut_short_by_its_header_is_refused(forest, tmp_path):
    """Reading stops before the end of the member, which is where ZIP would notice."""
    index, arrays = unpacked(model_bytes(forest))
    arrays[state(index)["oob_errors_"]["array"]] = np.zeros(9999)
    (tmp_path / "model").write_bytes(packed(index, arrays).replace(b"(9999,)", b"(1999,)"))
    with pytest.raises(dmlx.DmlxError, match="longer than its header says"):
        dmlx.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("index", "compression", "claimed_size", "words"),
    [
        ("{}", zipfile.ZIP_DEFLATED, 2, "it is compressed"),
        ("{}", zipfile.ZIP_STORED, 2**31 - 1, "larger than it is"),
        ("[" * 100_000, zipfile.ZIP_STORED, 100_000, "damaged"),
    ],
    ids=["compressed", "overstated", "nested"],
)
def test_a_small_file_cannot_ask_for_much(tmp_path, index, compression, claimed_size, words):
    with zipfile.ZipFile(content := io.BytesIO(), "w", compression) as archive:
        archive.writestr("model.json", index)
        archive.getinfo("model.json").file_size = claimed_size
    (tmp_path / "model").write_bytes(content.getvalue())
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.load(tmp_path / "model")
