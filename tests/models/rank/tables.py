import numpy as np
import pyarrow as pa

from tests.helpers import FEATURES, mixed_table


def ranking_table(n_rows, seed=0):
    """Mixed features, a `relevance` from 0 to 3, and a `query` of about 20 rows that are scattered over the table."""
    rows = mixed_table(n_rows, seed)
    relevance = np.digitize(rows["amount"].to_numpy(), [100, 110, 120])
    return rows.select(FEATURES).append_column("relevance", pa.array(relevance)).append_column("query", rows["group"])
