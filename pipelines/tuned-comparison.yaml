# Does a tuned tree beat a logistic model on January's flights, and does an untuned tree overfit?
name: tuned-comparison

data:
  path: sample:flights
  filter: arr_delay IS NOT NULL AND month = 1
  derive:
    late: arr_delay > 15
  target: late
  features: [day, sched_dep_time, sched_arr_time, carrier, origin, dest, distance]

models:
  tuned tree:
    type: GridSearchCV # it runs again inside each fold, so its reported score is fair
    estimator:
      type: DecisionTreeClassifier
    param_grid:
      max_depth: [6, 14]
      min_samples_leaf: [20, 80, 320]
    cv: 3
  full tree:
    type: DecisionTreeClassifier
  logistic:
    type: LogisticRegression

evaluate:
  cv: 5
  metrics: [roc_auc, average_precision, brier_score] # the search ranks by the first

diagnostics:
  full tree:
    validation_curve:
      param_name: max_depth
      param_range: [2, 4, 8, 12, 16, 24]
    bias_variance:
      n_rounds: 20
  logistic:
    learning_curve:
      train_sizes: [0.02, 0.1, 0.4, 1.0]
    permutation_importance:
      n_repeats: 3
