from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import dmlx


@pytest.mark.parametrize(
    "labels",
    [
        pa.array([2**64 - 2, 2**64 - 1], pa.uint64()),
        pa.array([Decimal(10**30), Decimal(10**30 + 1)]),
        pa.array([b"\xfe", b"\xff"]),
        pa.array([0, 1], pa.date32()),
        pa.array([0, 1], pa.timestamp("ns")),
    ],
    ids=lambda labels: str(labels.type),
)
def test_a_class_of_any_type_can_be_weighted(labels):
    rows = pa.table({"x": np.zeros(10), "y": labels.take(np.arange(10) % 2)})
    second = dmlx.DecisionTreeClassifier().fit(rows, "y").classes_[1]
    for key in (second, labels[1].as_py()):
        model = dmlx.DecisionTreeClassifier(class_weight={key: 3}).fit(rows, "y")
        assert model.predict_proba(rows)[0] == pytest.approx([0.25, 0.75])
