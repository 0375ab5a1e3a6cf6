"""A generated table with every kind of column, and a pipeline that derives its target."""

import numpy as np
import pandas as pd

PIPELINE = """\
data:
  path: old.parquet
  filter: status IN ('paid', 'default') AND opened < DATE '2024-10-01'
  derive: {bad: "CASE WHEN status = 'default' THEN 'yes' ELSE 'no' END", income: ln(income)}
  target: bad
  pos_label: "yes"
  weight: amount
  groups: branch
  drop: [status]
models:
  stump: {type: DecisionTreeClassifier, max_depth: 1}
  linear: {type: LogisticRegression}
evaluate: {cv: 2, metrics: [log_loss, recall], n_resamples: 0}
"""
WORDS = ["car", "für", "house", "holiday", "repairs", "tuition", "wedding", "urgent", "new", "small", "kitchen"]


def loans(n_rows, seed, start="2024-01-01"):
    random = np.random.default_rng(seed)
    income = random.lognormal(10, 0.5, n_rows)
    age = random.integers(18, 80, n_rows)
    celsius = random.normal(12, 8, n_rows).round(1)
    is_bad = random.logistic(size=n_rows) < 3 * (10 - np.log(income)) + (45 - age) / 12
    opened = pd.Timestamp(start) + pd.to_timedelta(random.integers(300 if seed == 0 else 9, size=n_rows), "D")
    return pd.DataFrame(
        {
            "loan": np.arange(n_rows) + seed * 1500,
            "customer_id": [f"secret-{seed}-{number}" for number in random.integers(20, size=n_rows)],
            "opened": opened.date,
            "month": opened.month,
            "income": income,
            "age": age,
            "celsius": np.where(random.random(n_rows) < 0.1, np.nan, celsius),
            "gain": np.where(random.random(n_rows) < 0.9, 0, random.lognormal(5, 0.5, n_rows)),
            "is_owner": random.random(n_rows) < 0.4,
            "city": random.choice(["Oslo", "Köln", "東京"], n_rows),
            "product": random.choice(["card", "mortgage"], n_rows),
            "purpose": [" ".join(random.choice(WORDS, 5)) for _ in range(n_rows)],
            "branch": random.integers(200, size=n_rows),
            "amount": random.uniform(1, 2, n_rows),
            "status": np.where(random.random(n_rows) < 0.2, "open", np.where(is_bad, "default", "paid")),
        }
    )
