"""A case's data: generating it as Parquet, and reading it in the form that a library takes.

A case's folder has ``train`` and ``test`` and, for prediction, ``batch``. Numeric features are named ``x0``, ``x1`` and
so on, text features ``c0``, ``c1``, and the target ``y``.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse, special

from benchmarks.sweep.cases import Case, Shape

_CELLS_A_FILE = 8_000_000
_MOST_ROWS_A_FILE = 1_000_000
_TEST_CELLS = 3_000_000
_FACTORS = 6  # the hidden quantities that the target depends on


def level_names(shape: Shape) -> list[str]:
    return [f"level {number}" for number in range(shape.levels)]


class Population:
    """A random relation between features and a target, from which any number of rows can be drawn.

    The numbers are correlated, and some are skewed or rounded. The levels follow Zipf's law. The target depends on some
    of the columns, partly through products and waves, and has noise.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self.shape = shape = case.shape
        self.random = random = np.random.default_rng([case.seed, case.number, 0, 1])
        self.n_numeric = shape.columns - shape.text_columns
        n_informative = min(self.n_numeric, round(random.integers(5, 30) / shape.density))
        self.informative = random.choice(self.n_numeric, n_informative, replace=False)
        loadings = random.standard_normal((_FACTORS, n_informative)) / np.sqrt(n_informative * shape.density)
        self.loadings = loadings.astype(np.float32)
        self.correlations = random.uniform(-0.7, 0.7, (self.n_numeric, 1)).astype(np.float32)
        self.level_effects = random.standard_normal((shape.text_columns, shape.levels)).astype(np.float32)
        directions = random.standard_normal((shape.outputs, _FACTORS))
        self.directions = (directions / np.linalg.norm(directions, axis=1, keepdims=True)).astype(np.float32)
        n_groups = random.integers(2, 50) if case.model == "kmeans" else 0
        self.centres = random.standard_normal((self.n_numeric, n_groups), dtype=np.float32)

    def rows(self, n_rows: int, first_row: int) -> pa.Table:
        numbers = self._numbers(n_rows)
        codes = self._codes(n_rows)
        factors = self.loadings @ numbers[self.informative]
        factors[0] += 0.5 * factors[1] * factors[2]
        factors[3] += np.sin(2 * factors[4])
        for column, column_codes in enumerate(codes):
            factors[column % _FACTORS] += self.level_effects[column, column_codes]
        scores = self.directions @ factors
        if self.shape.density == 1:
            numbers[4::7] = np.exp(numbers[4::7] / 2)
            numbers[6::7] = np.round(2 * numbers[6::7])
        names = pa.array(level_names(self.shape), pa.string())
        columns = {f"x{number}": self._with_nulls(values) for number, values in enumerate(numbers)}
        columns |= {f"c{number}": names.take(column_codes) for number, column_codes in enumerate(codes)}
        columns["y"] = self._target(scores)
        if query_rows := self.case.settings.get("query_rows"):
            columns["y"] = np.digitize(columns["y"], [0, 0.8, 1.5, 2.2])
            columns["query"] = (first_row + np.arange(n_rows)) // query_rows
        return pa.table(columns)

    def _numbers(self, n_rows: int) -> np.ndarray:
        """Return an array of shape (columns, rows)."""
        size = (self.n_numeric, n_rows)
        if self.shape.density < 1:
            numbers = np.zeros(size, self.shape.dtype)
            places = self.random.integers(numbers.size, size=round(numbers.size * self.shape.density))
            numbers.ravel()[places] = self.random.exponential(size=len(places))
            return numbers
        numbers = self.random.standard_normal(size, dtype=self.shape.dtype)
        numbers += self.correlations * self.random.standard_normal(n_rows, dtype=np.float32)
        if self.centres.size:
            numbers += self.centres[:, self.random.integers(self.centres.shape[1], size=n_rows)]
        return numbers

    def _codes(self, n_rows: int) -> np.ndarray:
        positions = self.random.random((self.shape.text_columns, n_rows))
        return ((self.shape.levels + 1) ** positions).astype(np.int32) - 1

    def _with_nulls(self, values: np.ndarray) -> pa.Array:
        is_null = self.random.random(len(values)) < self.shape.missing if self.shape.missing else None
        return pa.array(values, mask=is_null)

    def _target(self, scores: np.ndarray) -> np.ndarray:
        classes = self.shape.classes
        noisy = scores + 0.4 * self.random.standard_normal(scores.shape, dtype=np.float32)
        if not classes:
            return noisy[0].astype(self.shape.dtype)
        labels = (noisy[0] > 0 if classes == 2 else noisy.argmax(axis=0)).astype(np.int32)
        labels[: 10 * classes] = np.arange(min(len(labels), 10 * classes)) % classes  # every fold needs every class
        return labels


def _predictions(shape: Shape, random: np.random.Generator) -> pa.Table:
    """Return the truth ``y`` with a model's ``label`` and ``score``, for metrics and the bootstrap."""
    noise = random.standard_normal(shape.rows, dtype=shape.dtype)
    if not shape.classes:
        truth = random.standard_normal(shape.rows, dtype=shape.dtype)
        return pa.table({"y": truth, "score": truth + noise / 2})
    truth = random.integers(shape.classes, size=shape.rows, dtype=np.int32)
    label = np.where(noise < 0.5, truth, random.permutation(truth))
    return pa.table({"y": truth, "label": label, "score": special.expit(noise + (truth == 1))})


def _write(folder: Path, rows: pa.Table, number: int = 0) -> None:
    folder.mkdir(exist_ok=True)
    pq.write_table(rows, folder / f"part-{number:04}.parquet")


def write_tables(case: Case, folder: Path) -> None:
    shape = case.shape
    if case.family in ("metrics", "bootstrap"):
        _write(folder / "train", _predictions(shape, np.random.default_rng([case.seed, case.number])))
    elif case.family == "recommend":
        from dmlx.datasets import make_ratings

        sizes = (case.settings["users"], case.settings["items"], shape.rows * 11 // 10)
        events = make_ratings(*sizes, random_state=case.seed).to_arrow().select(["user", "item"])
        _write(folder / "train", events.slice(0, shape.rows))
        _write(folder / "test", events.slice(shape.rows))
    else:
        test_rows = case.settings.get("queries") or int(np.clip(_TEST_CELLS // shape.columns, 2000, 10_000))
        sizes = {"train": case.settings.get("training_rows", shape.rows), "test": test_rows}
        if case.family == "predict":
            sizes["batch"] = shape.rows
        population = Population(case)
        step = int(np.clip(_CELLS_A_FILE // (shape.columns + shape.outputs), 20_000, _MOST_ROWS_A_FILE))
        for part, n_rows in sizes.items():
            for number, start in enumerate(range(0, n_rows, step)):
                _write(folder / part, population.rows(min(step, n_rows - start), start), number)


def read(folder: Path, columns: list[str] | None = None) -> pa.Table:
    """Read a folder on all threads, with text as dictionaries. This is quicker than pandas or a dataset scan."""
    files = sorted(folder.glob("*.parquet"))
    text = [field.name for field in pq.read_schema(files[0]) if field.type == pa.string()]
    return pa.concat_tables(pq.ParquetFile(file, read_dictionary=text).read(columns) for file in files)


def features_of(rows: pa.Table, shape: Shape) -> np.ndarray | pd.DataFrame:
    """Return the features as a column-major array, which is the quickest to fill, or with text as a DataFrame."""
    names = [name for name in rows.column_names if name.startswith("x")]
    numbers = np.empty((len(rows), len(names)), shape.dtype, order="F")
    for position, name in enumerate(names):
        chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in rows[name].chunks]
        np.concatenate(chunks, out=numbers[:, position])
    if not shape.levels:
        return numbers
    frame = pd.DataFrame(numbers, columns=names, copy=False)
    levels = level_names(shape)
    for number in range(shape.text_columns):
        frame[f"c{number}"] = rows[f"c{number}"].to_pandas().cat.set_categories(levels)
    return frame


def in_memory(rows: pa.Table, case: Case) -> Any:
    """Return the features in the form that the case's user holds them in."""
    features = features_of(rows, case.shape)
    if isinstance(features, pd.DataFrame):
        return features
    if case.source == "frame":
        return pd.DataFrame(features, columns=[f"x{number}" for number in range(features.shape[1])], copy=False)
    return sparse.csr_matrix(features) if case.source == "sparse" else np.ascontiguousarray(features)


def converted(features: Any, form: str) -> Any:
    """Return `features` as a peer needs them: "native" (as they are), "dense" or "sparse".

    Text becomes codes in the dense form, and one-hot columns in the sparse form.
    """
    if form == "native":
        return features
    if sparse.issparse(features):
        return features if form == "sparse" else features.toarray()
    if isinstance(features, pd.DataFrame) and features.columns[-1].startswith("c"):
        text = [features[name].cat for name in features.columns if name.startswith("c")]
        numbers = features.iloc[:, : -len(text)].to_numpy()
        if form == "dense":
            return np.column_stack([numbers, *(column.codes.to_numpy(numbers.dtype) for column in text)])
        identity = sparse.identity(len(text[0].categories), numbers.dtype, "csr")
        one_hot = (identity[column.codes.to_numpy()] for column in text)
        return sparse.hstack([sparse.csr_matrix(numbers), *one_hot], "csr")
    return _compressed(np.asarray(features)) if form == "sparse" else np.asarray(features)


def _compressed(numbers: np.ndarray) -> sparse.csr_matrix:
    """Return a CSR matrix, several times faster than SciPy's constructor does."""
    if not numbers.flags.c_contiguous:
        return _compressed(np.ascontiguousarray(numbers.T)).T.tocsr()
    places = np.flatnonzero(numbers != 0)
    starts = np.searchsorted(places, np.arange(len(numbers) + 1) * numbers.shape[1])
    return sparse.csr_matrix((numbers.ravel()[places], places % numbers.shape[1], starts), numbers.shape)
