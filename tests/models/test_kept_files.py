"""The kept model files: every release must predict the same from them, and survive their being spoilt.

Never rewrite one to make a test pass. Users have files like them.
"""

import zlib

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import dmlx
from dmlx import engine, names
from dmlx.persistence.model_file import FORMAT_VERSION
from tests.contract.cases import marks_for
from tests.helpers import model_bytes
from tests.models.doctoring import change_an_array, change_the_index, flip_a_bit
from tests.models.kept_files import kept_files, outputs, rows_and_expected

N_TRIALS = 6  # of each kind, for each file

pytestmark = pytest.mark.filterwarnings("ignore")
each_file = pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=f"{path.parent.name}-{path.stem}", marks=marks_for(path.stem)) for path in kept_files()],
)


def test_every_estimator_has_a_file_of_the_current_format():
    kept = {path.stem.partition("-")[0] for path in kept_files() if path.parent.name == f"format_{FORMAT_VERSION}"}
    assert kept >= {name for name in names.ESTIMATORS if not name.endswith("SearchCV")}


@each_file
def test_a_kept_file_gives_the_same_outputs(path):
    rows, expected = rows_and_expected(path)
    found = outputs(dmlx.load(path), rows)
    assert found.column_names == expected.column_names
    for own, kept in zip(found.columns, expected.columns, strict=True):
        if pa.types.is_floating(kept.type):  # whose last bits can differ between processors
            assert_allclose(own, kept, rtol=1e-6, atol=1e-9)
        else:
            assert own.to_pylist() == kept.to_pylist()


def spoilt_models(path, spoil):
    """(what was done, the model) for each spoilt file that loads."""
    content, rng = path.read_bytes(), np.random.default_rng(zlib.crc32(path.stem.encode()))
    for _ in range(N_TRIALS):
        spoilt, done = spoil(content, rng)
        fsspec.filesystem("memory").pipe_file("spoilt.dmlx", spoilt)
        try:
            model = dmlx.load("memory://spoilt.dmlx")
        except dmlx.DmlxError as error:
            assert "is damaged" in str(error), done
        else:
            yield done, model


@each_file
def test_a_flipped_bit_is_refused_or_changes_nothing(path):
    """ZIP has fields, such as dates, that nothing reads."""
    for done, model in spoilt_models(path, flip_a_bit):
        assert model_bytes(model) == model_bytes(dmlx.load(path)), done


@each_file
@pytest.mark.parametrize("spoil", [change_the_index, change_an_array])
def test_a_doctored_file_is_refused_or_predicts_without_a_crash(path, spoil):
    rows = rows_and_expected(path)[0]
    for done, model in spoilt_models(path, spoil):
        try:
            with engine.inline():
                assert len(outputs(model, rows)) == len(rows)
                if hasattr(model, "recommend"):
                    model.recommend(), model.similar_items()
        except dmlx.DmlxError:
            continue  # the columns that it now asks for are not those of the rows, say
        except Exception as error:
            error.add_note(done)
            raise
