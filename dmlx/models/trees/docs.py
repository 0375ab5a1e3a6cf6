"""The descriptions of parameters and attributes that several tree models share."""

from dmlx.docstrings import fill_docstring

_COMMON = {
    "max_leaf_nodes": """
        max_leaf_nodes : int, optional
            The most leaves of a tree. With a limit, the leaf with the largest gain splits first.
        """,
    "min_samples_split": """
        min_samples_split : int or float, default 2
            The fewest distinct rows of a node that may split, or a fraction of the table.
        """,
    "max_bins": """
        max_bins : int, default 255
            The most bins of an ordered column, up to 65,535. Above 255, a value takes two bytes instead of one.
        """,
}

fill_tree_docstring = fill_docstring(
    **_COMMON,
    class_criterion="""
        criterion : {"gini", "entropy", "log_loss"}, default "gini"
            The impurity that splits reduce. "log_loss" is another name for "entropy".
        """,
    regression_criterion="""
        criterion : {"squared_error", "friedman_mse"}, default "squared_error"
            The impurity that splits reduce. Both give the same trees.
        """,
    max_depth="""
        max_depth : int, optional
            The greatest depth of a tree. By default there is no limit.
        """,
    forest_min_samples_leaf="""
        min_samples_leaf : int, float or "auto", default "auto"
            The fewest distinct rows of a leaf, or a fraction of the table. "auto" is 1 for each million rows that a
            tree draws, rounded up, and a fit warns if that is more than 1. If `max_depth`, `max_leaf_nodes` or
            `min_samples_split` is set, "auto" is 1. On free text alone, it is a quarter of the root of the rows.
        """,
    min_samples_leaf="""
        min_samples_leaf : int or float, default 1
            The fewest distinct rows of a leaf, or a fraction of the table.
        """,
    max_features="""
        max_features : int, float, "sqrt" or "log2", optional
            How many features a node tries, or what fraction of them. Constant ones do not count. None tries all.
        """,
    forest_class_max_features="""
        max_features : int, float, "sqrt", "log2" or None, default "sqrt"
            How many features a node tries, or what fraction of them. Constant ones do not count. None tries all.
        """,
    forest_regression_max_features="""
        max_features : int, float, "sqrt", "log2" or None, default 1.0
            How many features a node tries, or what fraction of them. Constant ones do not count. None tries all.
        """,
    n_estimators="""
        n_estimators : int, default 100
            The number of trees, at most 100,000.
        """,
    bootstrap="""
        bootstrap : bool, default True
            Whether each tree draws its rows with replacement, in proportion to their weights. Otherwise every tree
            takes all the rows, and none is out of bag.
        max_samples : int or float, optional
            How many rows each tree draws, or what fraction. By default, as many as there are rows with weight.
        """,
    forest_class_weight="""
        class_weight : dict, "balanced" or "balanced_subsample", optional
            A factor on the weight of each class's rows. "balanced" gives every class the same total weight.
            "balanced_subsample" uses the same factors, but applies them after the rows are drawn.
        """,
    voting="""
        voting : {"soft", "hard"}, default "soft"
            Whether to average the leaves' class shares, or to count the trees' votes.
        """,
    out_of_bag="""
        oob_score : bool, default True
            Whether to score each row with the trees that did not draw it.
        oob_importance : bool, default False
            Whether to measure permutation importance on those rows, at one prediction per feature and tree.
        """,
    classes_="""
        classes_ : ndarray of shape (n_classes,)
            The class labels, sorted.
        """,
    feature_importances_="""
        feature_importances_ : ndarray of shape (n_features,)
            Each feature's share of the fall in impurity.
        """,
    out_of_bag_attributes="""
        oob_score_ : float
            The out-of-bag accuracy, or R² for a regressor. It and all that follow need `bootstrap`, and `oob_score` or
            `oob_importance`.
        oob_errors_ : ndarray of shape (n_estimators,)
            The out-of-bag error rate or mean squared error of the first 1, 2, ... trees.
        n_never_oob_ : int
            The number of rows that every tree drew. The out-of-bag figures leave them out.
        oob_importances_, oob_importances_std_ : ndarray of shape (n_features,)
            The rise in a tree's error when a feature is shuffled: its mean and standard deviation over the trees.
        """,
    forest_class_attributes="""
        oob_decision_function_ : array of shape (n_rows, n_classes)
            Each training row's out-of-bag class shares, or NaN. It is lazy for lazy input, and is not saved.
        strength_, correlation_, error_bound_ : float
            Breiman's mean margin s, the trees' mean correlation ρ, and his bound ρ(1 − s²)/s² on the error.
        """,
    oob_prediction_="""
        oob_prediction_ : array of shape (n_rows,)
            Each training row's out-of-bag prediction, or NaN. It is lazy for lazy input, and is not saved.
        """,
)

fill_boosting_docstring = fill_docstring(
    **_COMMON,
    n_estimators="""
        n_estimators : int, optional
            The number of rounds, at most 1,000,000. By default, short trial fits that stop early choose it, and the
            model is then fitted on all the rows. The parameters that are "auto" then follow the table's size.
        """,
    learning_rate="""
        learning_rate : float or "auto", default "auto"
            The factor on every leaf's value. With `n_estimators`, "auto" is 0.1.
        """,
    max_depth="""
        max_depth : int, None or "auto", default "auto"
            The greatest depth of a tree. None sets no limit. With `n_estimators`, "auto" is 6.
        """,
    min_samples_leaf="""
        min_samples_leaf : int, float or "auto", default "auto"
            The fewest distinct rows of the round's sample in a leaf, or a fraction of the table. With `n_estimators`,
            "auto" is 20.
        """,
    l2_regularization="""
        l2_regularization : float or "auto", default "auto"
            λ in a leaf's Newton step, −G / (H + λ). With `n_estimators`, "auto" is 0, or 1 for four or more classes.
        """,
    subsample="""
        subsample : float or "auto", default "auto"
            Each row's chance of being in a round's sample. With `n_estimators`, "auto" is 1.
        """,
    max_features="""
        max_features : int, float, "sqrt", "log2", None or "auto", default "auto"
            How many of its tree's features a node tries, or what fraction of them. None tries all. With
            `n_estimators`, so does "auto".
        max_features_per_tree : int, float, "sqrt" or "log2", optional
            How many features each tree draws, or what fraction of them. The others cost it no time. None takes all.
        """,
    vary_trees="""
        vary_trees : bool or "auto", default "auto"
            Whether the rounds alternate between shallower and deeper trees, within `max_depth`, and between the best
            cuts and random ones. That overfits less, but needs more rounds. With `n_estimators`, "auto" is False.
        """,
    constraints="""
        monotonic_cst : dict or array-like of int, optional
            1 for a column in which the prediction must never fall, and -1 for one in which it must never rise: by
            column name, or with an entry for every column. For two classes it concerns the second's probability.
        interaction_cst : list of lists of str or int, "pairwise" or "no_interactions", optional
            The groups of columns that may appear together on a tree's path. The columns of no group form one more.
        """,
    early_stopping="""
        n_iter_no_change : int, optional
            Stop after this many rounds without a better validation loss, and keep the rounds up to the best. The
            model is then not fitted again on all the rows.
        validation_fraction : float or "auto", default "auto"
            The share of the rows that early stopping holds out, unless `fit` gets `X_val`. "auto" is 0.1, or 0.2 in
            the trial fits on a small table.
        tol : float, default 1e-4
            The share by which the validation loss must fall to count as better.
        """,
    X_val="""
        X_val : table, optional
            A validation table, which is scored after each round. Its columns have the same roles as those of `X`.
            Without `n_estimators`, the fit stops early on it, and makes no trial fits.
        """,
    attributes="""
        n_estimators_ : int
            The number of rounds that the model keeps.
        history_, validation_history_ : ndarray
            The mean loss on the training and the validation rows after each round that was run. Without validation
            rows, the second is empty. After trial fits, it is their mean loss at the corresponding rounds.
        chosen_params_ : dict
            Only without `n_estimators`: the number of rounds, and the values of the parameters that were "auto".
        feature_importances_ : ndarray of shape (n_features,)
            Each feature's share of the gain.
        """,
)
