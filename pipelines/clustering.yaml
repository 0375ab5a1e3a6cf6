# What kinds of flights leave New York? k-means on when they leave and how far they go.
name: kinds-of-flights
seed: 0

data:
  path: sample:flights
  features: [sched_dep_time, sched_arr_time, distance]

models:
  four:
    type: KMeans
    n_clusters: 4
    standardize: true # otherwise the column with the widest range would decide
    elbow: [2, 3, 6, 8, 12] # also fitted, for the report's elbow plot

evaluate:
  cv: 3
  metrics: [inertia, silhouette]
