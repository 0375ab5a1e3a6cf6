import numpy as np
import pyarrow as pa

from dmlx import engine


def oddly_sized():
    values = np.random.default_rng(0).random(20_001)
    return [(np.ones(size, np.uint8), values.copy(), pa.array(values.copy())) for size in range(1, 9)]


def sums(arrays):
    return [(plain.flags.aligned, plain.sum(), arrow.to_numpy().sum()) for _, plain, arrow in arrays]


def test_arrays_sum_alike_wherever_they_have_been(cluster):
    make = engine.stage("probe")
    fetched, sent = engine.compute([make(oddly_sized), make(sums, engine.broadcast("arrays", oddly_sized()))])
    assert sums(fetched) == sent == sums(oddly_sized())
