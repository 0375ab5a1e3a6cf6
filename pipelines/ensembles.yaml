# What do bagging and boosting add to one tree? Bagging steadies a deep tree, and boosting strengthens a shallow one.
name: ensembles
seed: 0

data:
  path: sample:flights
  filter: arr_delay IS NOT NULL AND month <= 3
  derive:
    late: arr_delay > 15
  target: late
  features: [month, day, sched_dep_time, sched_arr_time, carrier, origin, dest, distance]

models:
  deep tree: {type: DecisionTreeClassifier, min_samples_leaf: 5}
  bagged:
    type: BaggingClassifier
    estimator: {type: DecisionTreeClassifier, min_samples_leaf: 5}
    n_estimators: 30
  shallow tree: {type: DecisionTreeClassifier, max_depth: 4}
  boosted:
    type: AdaBoostClassifier
    estimator: {type: DecisionTreeClassifier, max_depth: 4}
    n_estimators: 60

evaluate:
  cv: 3
  metrics: [roc_auc, accuracy]
