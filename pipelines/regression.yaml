# How late will a flight arrive, once it has left? Huber's loss gives up a little RMSE for the typical flight.
name: arrival-delay
seed: 0

data:
  path: sample:flights
  filter: arr_delay IS NOT NULL AND month <= 2
  target: arr_delay
  features: [dep_delay, sched_dep_time, carrier, origin, dest, distance]

models:
  least squares: {type: LinearRegression}
  huber: {type: LinearRegression, loss: huber}
  lasso: # of the standardised levels too, so that a rare one is not penalised for being rare
    type: LinearRegression
    penalty: l1
    alpha: 0.3
    steps:
      - {type: SimpleImputer, strategy: median}
      - {type: OneHotEncoder}
      - {type: StandardScaler}

evaluate:
  cv: 3
  metrics: [rmse, mae, r2]
