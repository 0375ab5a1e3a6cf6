"""The parts of docstrings that the linear models share."""

from dmlx.docstrings import fill_docstring

fill_linear_docstring = fill_docstring(
    penalty="""
        penalty : {"l2", "l1", "elasticnet"} or None, default "l2"
            The penalty on the coefficients β: ‖β‖² / 2, ‖β‖₁, a mix of both, or none. The intercept has no penalty.
        """,
    C="""
        C : float, default 1.0
            The weight of the loss against the penalty. Smaller values penalise more, and ``np.inf`` not at all.
        """,
    l1_ratio="""
        l1_ratio : float, optional
            The L1 share of the penalty, from 0 (ridge) to 1 (lasso). Beside the default `penalty` it alone decides the
            mix. "elasticnet" without it takes 0.5.
        """,
    fit_intercept="""
        fit_intercept : bool, default True
            Whether the model has an intercept.
        """,
    standardize="""
        standardize : bool, default True
            Whether to penalise the coefficients of standardised columns. False gives scikit-learn's objective. Either
            way, `coef_` is in the columns' own units.
        """,
    margin_loss="""
        loss : {"squared_hinge", "hinge"}, default "squared_hinge"
            The loss of a row inside the margin. The hinge takes about ten times as many passes.
        """,
    solver="""
        solver : {"auto", "direct", "newton", "lbfgs", "gd", "sgd", "minibatch", "parallel_sgd"}, default "auto"
            "direct" (for least squares and ridge only), "newton" and "lbfgs" are exact, and "auto" takes the one that
            is cheapest for the table's shape. "gd" is gradient descent on all the rows. The stochastic solvers take a
            step for each row, for each batch, or for each row in several replicas at once.
        """,
    max_iter="""
        max_iter : int, optional
            The most epochs: by default 500 for "newton", 5,000 for "lbfgs", 2,000 for "gd" and otherwise 1,000.
        """,
    tol_and_steps="""
        tol : float, optional
            The solver stops when an epoch gains less than this share of the objective: by default 1e-10 for "newton",
            1e-13 for "lbfgs", 1e-6 for "gd" and otherwise 1e-4.
        learning_rate : {"adaptive", "invscaling", "constant"}, default "adaptive"
            How the step size of "gd" and the stochastic solvers changes: it is halved when an epoch gains too little,
            divided by the root of the epoch's number, or kept.
        eta0 : float, optional
            Their first step size, on standardised terms. By default it follows from the loss and the table.
        batch_size : int, default 32
            The rows in a step of "minibatch".
        n_replicas : int, default 8
            The number of replicas that "parallel_sgd" averages. It changes the model, and is the most cores in use.
        """,
    kernel_options="""
        kernel : {"rbf", "poly"}, default "rbf"
            exp(−gamma ‖x − l‖²) or (gamma x·l + coef0) ** degree, for a row x and a landmark l.
        degree : int, default 3
            The degree of the polynomial kernel, at most 20.
        gamma : {"scale", "auto"} or float, default "scale"
            The kernel's scale. "scale" is 1 / the terms' total variance, and "auto" 1 / the number of columns.
        coef0 : float, default 1.0
            The constant of the polynomial kernel. With 0, as in scikit-learn, the lower powers are left out.
        n_components : int, default 1000
            The number of landmarks, at most 10,000. More approximate better. They are saved with the model.
        """,
    kernel_stopping="""
        max_iter : int, optional
            The most epochs: by default 500 for "newton", 5,000 for "lbfgs" and 2,000 for "gd".
        tol : float, optional
            The solver stops when an epoch gains less than this share of the objective, by default 1e-5.
        """,
    kernel_standardize="""
        standardize : bool, default True
            Whether to standardise numeric columns before the kernel sees them.
        """,
    classes_="""
        classes_ : ndarray of shape (n_classes,)
            The sorted classes.
        """,
    class_coefficients="""
        coef_ : ndarray of shape (1, n_terms) or (n_classes, n_terms)
            The coefficients, in the columns' own units. With two classes there is one row, for the second class.
        intercept_ : ndarray of shape (1,) or (n_classes,)
            The intercepts.
        """,
    terms="""
        term_names_ : ndarray of shape (n_terms,)
            What each coefficient multiplies: a numeric column, a level of a categorical one, or words of a text.
        summary : DataFrame
            The intercept and the coefficients, by term.
        """,
    standard_errors="""
        standard_errors : bool or "auto", default "auto"
            Whether a fit without a penalty computes standard errors. "auto" does for up to 1,000 terms, of which 300
            may be numeric columns. True allows 5,000, and raises an error if the model can have none.
        """,
    inference="""
        std_errors_, intercept_std_error_, confidence_intervals_ : ndarray
            Only without a penalty: the standard errors and 95 % intervals of `coefficient_table`, which `summary` then
            shows too.
        dispersion_ : float
            Only without a penalty: the estimated variance of the noise, or 1 if the model fixes it.
        """,
    glm_parameters="""
        alpha : float, default 0.0
            The strength of the penalty, as in scikit-learn, whose default is 1.
        l1_ratio : float, optional
            The L1 share of the penalty, from 0 (ridge, the default) to 1 (lasso).
        fit_intercept : bool, default True
            Whether the model has an intercept.
        standardize : bool, default False
            Whether to penalise the coefficients of standardised columns. `coef_` is in the columns' own units.
        solver : {"auto", "newton", "newton-cholesky", "lbfgs"}, default "auto"
            All are exact. "auto" and "newton-cholesky" take the one that is cheapest for the table's shape.
        max_iter : int, optional
            The most epochs: by default 500 for "newton" and 5,000 for "lbfgs".
        tol : float, optional
            The solver stops when an epoch gains less than this share of the objective, by default 1e-10 or less.
        """,
    glm_features="""
        text_features : list of str or int, optional
            With `generate_features`: the columns that hold free text. By default they are recognised from their values.
        generate_features : bool, default False
            Whether to make terms from dates and free text, and to leave out useless categories of many levels. By
            default the model has exactly the table's columns, as in statsmodels.
        """,
    glm_coefficients="""
        coef_ : ndarray of shape (n_terms,)
            The coefficients on the scale of the link, in the columns' own units. Without a penalty, a category's first
            level has 0.
        intercept_ : float
            The intercept.
        """,
    solver_record="""
        solver_ : str
            The solver that was used.
        history_ : ndarray of shape ``(n_iter_,)``
            The objective after each epoch, as a mean over the rows.
        n_iter_ : int
            The number of epochs.
        converged_ : bool
            Whether the solver met `tol`. If not, `fit` gave a `ConvergenceWarning`.
        """,
)
