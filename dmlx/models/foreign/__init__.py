"""Estimators of other libraries that follow scikit-learn's protocol, behind dmlx's interface."""
