"""The features that trees and linear models generate from the user's dates, categories, ids and free text.

`planning` chooses and fits the generators, and `generated` applies them to new rows. `estimator` joins both to a model.
"""
