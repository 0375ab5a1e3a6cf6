# Which of a day's flights on a route will be the most punctual? Each route and day is a query.
name: punctual-flights
seed: 0

data:
  path: sample:flights
  filter: arr_delay IS NOT NULL
  derive:
    route_day: concat_ws(' ', origin, dest, month, day)
    punctuality: CASE WHEN arr_delay <= -15 THEN 3 WHEN arr_delay <= 0 THEN 2 WHEN arr_delay <= 15 THEN 1 ELSE 0 END
  target: punctuality
  groups: route_day # folds and intervals go by query
  features: [month, sched_dep_time, sched_arr_time, carrier, origin, dest, distance]

models:
  pointwise:
    type: PointwiseRanker
  ranknet:
    type: RankNet
  lambdarank:
    type: LambdaRank
    max_iter: 40
  listnet:
    type: ListNet
  lambdamart:
    type: LambdaMART

evaluate:
  cv: 3
  metrics: [ndcg@3, map, mrr, precision@1, inverted_share]
