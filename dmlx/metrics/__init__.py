"""Exact scores over any number of rows, under scikit-learn's names."""

from dmlx.metrics.functions import (
    accuracy_score,
    confusion_matrix,
    f1_score,
    false_positive_rate,
    log_loss,
    mean_absolute_error,
    mean_squared_error,
    precision_score,
    r2_score,
    recall_score,
    roc_auc_score,
    roc_curve,
    root_mean_squared_error,
    specificity_score,
)

__all__ = [
    "accuracy_score",
    "confusion_matrix",
    "f1_score",
    "false_positive_rate",
    "log_loss",
    "mean_absolute_error",
    "mean_squared_error",
    "precision_score",
    "r2_score",
    "recall_score",
    "roc_auc_score",
    "roc_curve",
    "root_mean_squared_error",
    "specificity_score",
]
