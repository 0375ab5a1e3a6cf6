# Will a January flight be late? Ask the flights that are most like it.
name: similar-flights
seed: 0

data:
  path: sample:flights
  filter: month = 1 AND arr_delay IS NOT NULL
  derive:
    late: arr_delay > 15
  target: late
  features: [day, sched_dep_time, distance, carrier, origin]

models:
  uniform: {type: KNeighborsClassifier, n_neighbors: 25, standardize: true}
  by-distance: {type: KNeighborsClassifier, n_neighbors: 25, standardize: true, weights: distance, metric: manhattan}

evaluate:
  cv: 5
  metrics: [roc_auc, accuracy]
