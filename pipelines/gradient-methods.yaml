# Four ways down the same loss. The report overlays their loss curves, and Newton's method shows where the bottom is.
name: gradient-methods
seed: 0

data:
  path: sample:flights
  filter: arr_delay IS NOT NULL
  derive:
    late: arr_delay > 15
  target: late
  features: [month, day, sched_dep_time, sched_arr_time, carrier, origin, dest, distance]
  categorical: [month]

models:
  batch: {type: LogisticRegression, solver: gd}
  stochastic: {type: LogisticRegression, solver: sgd}
  mini-batch: {type: LogisticRegression, solver: minibatch, batch_size: 64}
  parallel: {type: LogisticRegression, solver: parallel_sgd, n_replicas: 8}
  exact: {type: LogisticRegression, solver: newton}

evaluate:
  cv: 3
  metrics: [roc_auc, log_loss]
