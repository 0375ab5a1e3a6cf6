"""The parts of docstrings that the recommenders share."""

RECOMMENDER_TEXTS = {
    "id_columns": """
        user : str, default "user"
            The column of user ids, which may be numbers, text, bytes, UUIDs or times.
        item : str, default "item"
            The column of item ids.
        """,
    "bias_regularization": """
        bias_regularization : float, default 3.0
            The penalty on the squared biases. Each is shrunk as if by this many further ratings at the mean.
        """,
    "implicit": """
        implicit : bool, default False
            Whether `y` holds amounts of use, such as plays, instead of ratings. A fit without `y` is always implicit.
        compress_amounts : bool, default True
            Whether to take log₂(1 + amount / the amounts' geometric mean), so that their unit and a few huge ones do
            not matter. Amounts of which the largest is from 1 to 20 are always taken as they are.
        """,
    "min_relevant": """
        min_relevant : float, optional
            For ranking metrics, the lowest held-out rating or amount at which an item counts as relevant.
        """,
    "attributes": """
        user_ids_, item_ids_ : ndarray
            The known ids, sorted. They give the order of the rows of every other attribute.
        baseline_ : Biases
            The `mean` rating, and the biases of the `users` and the `items`. All are zero for implicit feedback.
        is_implicit_ : bool
            Whether the model was fitted on implicit feedback.
        """,
    "n": """
        n : int, default 10
            The length of each list. A list is shorter if there are too few candidates.
        """,
}
