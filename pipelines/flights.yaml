# Will a flight arrive more than 15 minutes late? Judged only by what is known when it is booked.
name: flight-delays
seed: 0

data:
  path: sample:flights # or a path relative to this file, or a URL
  filter: arr_delay IS NOT NULL # leaves out cancelled and diverted flights
  derive:
    late: arr_delay > 15
  target: late
  features: [month, day, sched_dep_time, sched_arr_time, carrier, origin, dest, distance]

models:
  forest:
    type: RandomForestClassifier
    n_estimators: 100
    min_samples_leaf: 5
  boosting:
    type: GradientBoostingClassifier
    n_estimators: 100
    max_depth: 6
    learning_rate: 0.1
  logistic:
    type: LogisticRegression
    solver: parallel_sgd
    n_replicas: 8

evaluate:
  cv: 5
  metrics: [roc_auc, accuracy, precision, recall, f1, log_loss]
