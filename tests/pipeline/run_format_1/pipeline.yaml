data:
  path: sample:flights
  filter: month = 1 AND day = 1 AND air_time IS NOT NULL
  derive: {distance: ln(distance)}
  target: air_time
  features: [distance, origin]
models:
  linear: {type: LinearRegression}
  tree: {type: DecisionTreeRegressor, max_depth: 2}
evaluate: {cv: 2, metrics: [rmse], n_resamples: 0}
