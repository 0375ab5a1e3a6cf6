# Which of New York's three airports does a flight leave from? No straight line through these columns tells them apart.
name: airports
seed: 0

data:
  path: sample:flights
  filter: month = 1
  target: origin
  features: [sched_dep_time, sched_arr_time, distance, carrier]

models:
  linear: {type: LinearSVC}
  rbf: {type: KernelSVC, C: 10, gamma: 1, n_components: 300}

evaluate:
  cv: 3
  metrics: [accuracy, f1]
