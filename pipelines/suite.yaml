# Every family, side by side on one cluster. The target is how punctual a January flight was, from 0 to 3. Classifiers
# take that as a class, regressors as a number, rankers as relevance and recommenders as a rating.
name: suite
seed: 0

data:
  path: sample:flights
  filter: arr_delay IS NOT NULL AND month = 1
  derive:
    route_day: concat_ws(' ', origin, dest, day)
    punctuality: CASE WHEN arr_delay <= -15 THEN 3 WHEN arr_delay <= 0 THEN 2 WHEN arr_delay <= 15 THEN 1 ELSE 0 END
  target: punctuality
  groups: route_day # a ranker's query. Folds and intervals keep it whole
  features: [dep_delay, sched_dep_time, distance, carrier, origin]

models:
  tree:
    type: GridSearchCV
    estimator: {type: DecisionTreeClassifier}
    param_grid: {max_depth: [4, 8]}
    cv: 2
  forest: {type: RandomForestClassifier, n_estimators: 30, min_samples_leaf: 10}
  boosting: {type: GradientBoostingClassifier, n_estimators: 30}
  adaboost: {type: AdaBoostClassifier, n_estimators: 20}
  parallel SGD: {type: LogisticRegression, solver: parallel_sgd, tol: 0.001}
  linear SVM: {type: OneVsRestClassifier, estimator: {type: LinearSVC}}
  kernel SVM: {type: KernelSVC, n_components: 100}
  neighbours: {type: KNeighborsClassifier, n_neighbors: 25, standardize: true}

  extra trees: {type: ExtraTreesRegressor, n_estimators: 30, min_samples_leaf: 10}
  bagging: {type: BaggingRegressor, estimator: {type: DecisionTreeRegressor, min_samples_leaf: 20}, n_estimators: 10}
  least squares:
    type: LinearRegression
    steps: [{type: SimpleImputer}, {type: OneHotEncoder}, {type: StandardScaler}]

  k-means: {type: KMeans, n_clusters: 4, standardize: true}

  # Which destinations suit an aircraft?
  user-based: {type: UserBasedRecommender, user: tailnum, item: dest, min_relevant: 2}
  item-based: {type: ItemBasedRecommender, user: tailnum, item: dest, min_relevant: 2}
  ALS: {type: ALSRecommender, user: tailnum, item: dest, min_relevant: 2}

  pointwise: {type: PointwiseRanker, estimator: {type: LinearRegression}}
  RankNet: {type: RankNet}
  LambdaRank: {type: LambdaRank, max_iter: 20}
  ListNet: {type: ListNet}
  LambdaMART: {type: LambdaMART, n_estimators: 30}

bootstrap:
  mean delay: {statistic: mean, column: arr_delay, by: origin}

evaluate:
  cv: 3 # with no metrics named, each model gets its usual ones
