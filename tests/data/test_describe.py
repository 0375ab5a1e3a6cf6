import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx.data import column_profile, schemas
from tests.helpers import mixed_table

ROWS = mixed_table(150_000)


def test_describe_agrees_with_pandas():
    described, frame = dmlx.as_table(ROWS).describe(), ROWS.to_pandas()
    assert described["missing"].to_dict() == frame.isna().sum().to_dict()
    assert described.loc["colour", ["kind", "levels"]].tolist() == ["categorical", 5]
    assert described.loc["day", "max"] == np.datetime64(frame["day"].max())
    size = frame["size"]
    expected = [size.mean(), size.std(ddof=0), size.min(), size.max()]
    assert described.loc["size", ["mean", "std", "min", "max"]].tolist() == pytest.approx(expected)


def test_levels_are_counted_while_they_are_few_and_then_estimated():
    numbers = np.arange(300_000)
    texts = {"few": numbers % 65_535, "many": numbers // 2}
    ids = {name: [f"{n % 100:08}-{n // 100:015}" for n in values.tolist()] for name, values in texts.items()}
    levels = dmlx.as_table(pa.table(ids)).describe()["levels"]
    assert levels["few"] == 65_535
    assert levels["many"] == pytest.approx(150_000, rel=0.015)


def test_any_column_can_be_described_and_shown(tmp_path):
    last, beyond = np.datetime64("9999-12-31T23:59:59.999999"), np.datetime64("290000-01-01", "us")
    columns = {
        "bytes": [b"\xff", None],
        "false text": pa.array([b"\xff", b"a"]).view(pa.string()),
        "last": pa.array(np.array([last, last])).cast(pa.timestamp("us", "Europe/Paris")),
        "beyond": pa.array([int(beyond.astype(np.int64)), 1 - 2**63], pa.timestamp("us", "UTC")),
        "days": pa.array([2**31 - 1, None], pa.date32()),
        "embedding": [[1.0, 3.0], None],
        "ragged": [[1], [1, 2]],
        "struct": [{"a": 1}, None],
        "nothing": [None, None],
        "empty": ["", ""],
        "infinite": [np.inf, 1],
        "disputed": [1, 2],
    }
    pq.write_table(pa.table(columns), tmp_path / "1")
    pq.write_table(pa.table({"disputed": ["a"]}), tmp_path / "2")
    table = dmlx.read_parquet(tmp_path)
    described = table.describe()
    unusable = described.index[described["kind"] == "unusable"].tolist()
    assert unusable == ["ragged", "struct", "disputed"]
    assert described.loc["embedding", ["kind", "missing", "levels", "mean"]].tolist() == ["embedding", 2, 2, 2]
    assert (described.loc["last", "max"], described.loc["beyond", "max"]) == (last, beyond)
    assert "9999-12-31" in described.to_string()
    assert "290000-01-01" in table.drop("disputed").head().to_string()
    assert table.drop("disputed").filter("false").describe()["missing"].sum() == 0


class TestLimits:
    def test_classes(self):
        for target, words in [(np.arange(2001.0), "more than 2,000 classes"), (np.arange(2001) / 7, "Use a regressor")]:
            with pytest.raises(dmlx.DmlxError, match=words):
                dmlx.DecisionTreeClassifier().fit(np.zeros((2001, 1)), target)

    @pytest.mark.parametrize(("limit", "words"), [("MAX_LEVELS", "values"), ("MAX_VOCABULARY_BYTES", "MiB")])
    def test_categories(self, monkeypatch, limit, words):
        monkeypatch.setattr(column_profile, limit, 1000)
        with pytest.raises(dmlx.DmlxError, match=f"'id' has more than .*{words}.*drop it"):
            dmlx.DecisionTreeRegressor(generate_features=False).fit(
                pa.table({"id": list(map(str, range(1001))), "y": range(1001)}), "y"
            )

    def test_columns(self, tmp_path, monkeypatch):
        too_wide = np.zeros((2, schemas.MAX_COLUMNS + 1))
        for data in (too_wide, pa.table({"embedding": too_wide.tolist()})):
            with pytest.raises(dmlx.DmlxError, match=r"100,001 columns in .*, and the limit is 100,000"):
                dmlx.KMeans(1).fit(data)
        monkeypatch.setattr(schemas, "MAX_COLUMNS", 3)
        pq.write_table(ROWS.slice(0, 1), tmp_path / "p")
        with pytest.raises(dmlx.DmlxError, match=f"9 columns in {tmp_path}/p"):
            dmlx.read_parquet(tmp_path)
