"""What the usual scores mean, for a reader who does not work with them."""

import re
from collections.abc import Iterable

_MEANINGS = {
    "accuracy": "the share of rows that get the right class",
    "balanced_accuracy": "the share of a class's rows that are found, averaged over the classes",
    "roc_auc": "the chance that a row of the class is scored above one that is not. Guessing gives 0.5",
    "average_precision": "precision, averaged over all thresholds. Guessing gives the class's share of the rows",
    "precision": "of the rows that are given the class, the share that have it",
    "recall": "of the rows that have the class, the share that are given it",
    "specificity": "of the rows that lack the class, the share that are not given it",
    "f1": "one figure that is high only if both precision and recall are",
    "log_loss": "a penalty for wrong probabilities, and most for confident mistakes",
    "brier_score": "the mean squared error of the probabilities",
    "rmse": "the typical error in the target's units, with large errors counting more",
    "mae": "the mean size of the error, in the target's units",
    "mse": "the mean squared error",
    "pinball_loss@": "the error of a predicted quantile, which is lowest if that share of targets lies below it",
    "r2": "the share of the target's variance that is explained. Always predicting the mean gives 0",
    "ndcg": "how near the top of a list is to the best order, from 0 to 1",
    "ndcg@": "how near the top of a list is to the best order, from 0 to 1",
    "precision@": "the share of the top of a list that is relevant",
    "recall@": "the share of the relevant items that are at the top of a list",
    "map": "the precision at each relevant item of a list, averaged",
    "mrr": "one over the place of a list's first relevant item, averaged",
    "inertia": "the squared distances from the rows to their clusters' centres",
    "silhouette": "how much nearer a row is to its own cluster than to the next, from -1 to 1",
}


def meanings(metrics: Iterable[str]) -> dict[str, str]:
    """Of those among `metrics` that have one. ``f1[a]`` and ``f1[b]`` share the entry ``f1``."""
    names = (metric.partition("[")[0] for metric in metrics)
    stems = {name: re.sub(r"(?<=@)[\d.]+$|_(macro|micro|weighted)$", "", name) for name in names}
    return {name: _MEANINGS[stem] for name, stem in stems.items() if stem in _MEANINGS}
