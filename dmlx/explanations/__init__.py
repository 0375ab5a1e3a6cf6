"""Explanations of fitted models: SHAP values for each row, and partial dependence.

`explainers` builds a model's explainer from those of `trees`, `linear` and `kernels`, which are exact, and from the
`blends`, which combine them. `origins` traces a model's features back to the user's columns, and `outputs` turns the
values into a table's columns. An explanation is a row-wise step of a table, so it runs wherever a prediction does.
"""
