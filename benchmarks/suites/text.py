"""Logistic regression on free text, against scikit-learn's TF-IDF of words and word pairs, from a DataFrame."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

import dmlx
from benchmarks.harness import Benchmark, Job, Target, faster_than

N_WORDS = 30_000
MEAN_LENGTH = 60
TEST_ROWS = 10_000
WARM_UP_ROWS = 500


def reviews(n_rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return texts whose words follow Zipf's law, and a noisy label that follows a tenth of the words."""
    language = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(language.choice(letters, 2 + rank.bit_length() // 2)) for rank in range(N_WORDS)], object)
    effects = language.normal(size=N_WORDS) * (language.random(N_WORDS) < 0.1)
    shares = 1 / np.arange(3, 3 + N_WORDS)
    rng = np.random.default_rng(seed)
    ends = np.cumsum(1 + rng.poisson(MEAN_LENGTH, n_rows))
    texts = np.split(rng.choice(N_WORDS, ends[-1], p=shares / shares.sum()), ends[:-1])
    scores = np.array([effects[text].sum() for text in texts]) - MEAN_LENGTH * np.average(effects, weights=shares)
    rows = pd.DataFrame({"review": [" ".join(words[text]).capitalize() + "." for text in texts]})
    return rows, scores + rng.logistic(size=n_rows) > 0


def tfidf_and_logistic() -> Any:
    terms = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    return make_pipeline(make_column_transformer((terms, "review")), LogisticRegression(C=10, max_iter=1000))


@contextmanager
def job(make: Callable[[], Any], n_rows: int, times_prediction: bool) -> Iterator[Job]:
    train = reviews(n_rows, seed=1)
    test, truth = reviews(n_rows if times_prediction else TEST_ROWS, seed=2)
    make().fit(*reviews(WARM_UP_ROWS, seed=3)).predict_proba(test[:WARM_UP_ROWS])
    if times_prediction:
        yield Job(partial(make().fit(*train).predict_proba, test), partial(log_loss, truth))
    else:
        yield Job(partial(make().fit, *train), lambda model: log_loss(truth, model.predict_proba(test)))


def contest(n_rows: int, times_prediction: bool = False) -> Benchmark:
    models = {"dmlx": dmlx.LogisticRegression, "scikit-learn": tfidf_and_logistic}
    contenders = {name: partial(job, make, n_rows, times_prediction) for name, make in models.items()}
    ratio = Target(
        "log loss against scikit-learn's", lambda found: found["dmlx"].score / found["scikit-learn"].score, most=1.02
    )
    title = f"{'predicting' if times_prediction else 'fitting'} a logistic regression on {n_rows:,} texts"
    return Benchmark(title, "Test log loss", contenders, [faster_than("scikit-learn", 2), ratio])


BENCHMARKS = {
    "text-fit-small": partial(contest, 5000),
    "text-fit-large": partial(contest, 100_000),
    "text-predict": partial(contest, 50_000, times_prediction=True),
}
