# Three recommenders on generated ratings. No real person or item is behind them.
# docs/recommenders.md shows how to use MovieLens instead.
name: generated-ratings
seed: 0

data:
  path: sample:ratings # columns user, item and rating
  target: rating # without a target, each row counts as one event, and rmse and mae do not apply

models:
  users-like-you: {type: UserBasedRecommender, min_relevant: 4}
  items-like-this: {type: ItemBasedRecommender, min_relevant: 4}
  als: {type: ALSRecommender, min_relevant: 4}

evaluate:
  cv: 5
  metrics: [rmse, mae, precision@10, recall@10, ndcg@10]
