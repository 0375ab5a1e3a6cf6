import dmlx
from tests.contract.cases import Case
from tests.contract.families.boosting import SMALL, spread_fit
from tests.models.rank.tables import ranking_table


def fit(model, data, **options):
    return model.fit(data, "relevance", groups="query", **options)


def case(model, fit=fit):
    """scikit-learn's checks pass no groups."""
    return Case(model, n_rows=70_000, make_rows=ranking_table, target="relevance", fit=fit, sklearn_checks=False)


CASES = [
    case(dmlx.PointwiseRanker(dmlx.DecisionTreeRegressor(max_depth=4))),
    case(dmlx.RankNet(hidden_units=3, max_iter=3, truncation=5)),
    case(dmlx.LambdaRank(max_iter=3, truncation=5)),
    case(dmlx.ListNet(max_iter=3)),
    case(dmlx.LambdaMART(3, subsample=0.8, truncation=5, **SMALL), spread_fit("relevance", groups="query")),
]
