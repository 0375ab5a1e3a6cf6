"""Printed rules are applied to the rows as a reader would apply them, and must give the model's predictions."""

import ast
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dmlx
from dmlx.models.trees.display import export_text, plot_tree
from dmlx.models.trees.tree import is_sound
from tests.helpers import FEATURES, mixed_table

CONDITION = re.compile(r"(\w+) (≤|>|not in|in|is not missing|is missing) ?(.*?)( or missing)?")


def rows(seed):
    frame = mixed_table(1500, seed).to_pandas(date_as_object=False)
    frame["amount"] += 40 * frame["size"].isna() + 30 * (frame["group"] % 3)
    frame["code"] = "c" + frame["group"].astype(str)
    return frame[[*FEATURES, "code", "amount"]]


def holds(condition, frame):
    name, test, operand, or_missing = CONDITION.fullmatch(condition).groups()
    values = frame[name]
    if test.startswith("is"):
        return values.isna() == (test == "is missing")
    if test.endswith("in"):
        found = values.isin(ast.literal_eval(operand)) == (test == "in")
    else:
        found = (values <= (pd.Timestamp(operand) if name == "day" else float(operand))) == (test == "≤")
    return np.where(values.isna(), bool(or_missing), found)


def follow(text, frame):
    reaching, answers = [np.ones(len(frame), bool)], np.full(len(frame), np.nan)
    for line in text.splitlines():
        stem, rule = line.split("─ ")
        condition, _, outcome = rule.partition(" → ")
        depth = len(stem) // 3 + 1
        reaching[depth:] = [reaching[depth - 1] & np.asarray(holds(condition, frame))]
        if outcome:
            assert np.isnan(answers[reaching[-1]]).all()
            answers[reaching[-1]] = float(outcome)
    return answers


@pytest.mark.filterwarnings("ignore:Column 'code' has new categories")
@pytest.mark.parametrize(
    "model",
    [dmlx.DecisionTreeRegressor(min_samples_leaf=4), dmlx.ExtraTreesRegressor(3, max_depth=7, oob_score=False)],
    ids=["tree", "forest"],
)
def test_the_printed_rules_give_the_predictions(model):
    model.set_params(generate_features=False).fit(rows(0), "amount")
    fresh = rows(1)
    fresh.loc[::7, "code"], fresh.loc[::11, "age"] = "unseen", np.nan
    texts = [export_text(model, tree=at, max_depth=None, max_levels=None) for at in range(len(model.trees_))]
    assert_allclose(np.mean([follow(text, fresh) for text in texts], axis=0), model.predict(fresh), rtol=1e-5)
    assert all(words in "".join(texts) for words in ("not in {", " or missing", "day ≤ 202"))


def test_classes_limits_and_awkward_names():
    frame = pd.DataFrame({"a\n$x^{$": [1.0, 2, 3, 4, np.nan, np.nan], "y": list("aabbcc")})
    model = dmlx.DecisionTreeClassifier().fit(frame, "y")
    assert export_text(model).splitlines() == [
        "├─ a\\n$x^{$ is missing → c 100 %",
        "└─ a\\n$x^{$ is not missing",
        "   ├─ a\\n$x^{$ ≤ 2.5 → a 100 %",
        "   └─ a\\n$x^{$ > 2.5 → b 100 %",
    ]
    assert export_text(model, max_depth=1).splitlines()[1].endswith("not missing → … 2 leaves: a or b")
    figure = plot_tree(model)
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert {"a 100 %", "a\\n$x^{$ is missing"} <= {text.get_text() for text in figure.axes[0].texts}
    stump = dmlx.DecisionTreeClassifier(min_samples_leaf=6).fit(frame, "y")
    assert export_text(stump) == "a 33.3 %, b 33.3 %, c 33.3 %"
    assert plot_tree(stump)._repr_png_()


def test_long_lists_of_categories_are_cut():
    model = dmlx.DecisionTreeRegressor(max_depth=1).fit(rows(0)[["code", "amount"]], "amount")
    assert re.search(r"code in \{'c\d+', 'c\d+', … \d+ more\}", export_text(model, max_levels=2))


def test_a_boosted_tree_says_what_it_adds():
    frame = pd.DataFrame({"x": np.arange(100.0), "y": np.arange(100) >= 50})
    model = dmlx.GradientBoostingClassifier(1, max_depth=1).fit(frame, "y")
    assert export_text(model) == "├─ x ≤ 49.5 or missing → -0.2 for True\n└─ x > 49.5 → +0.2 for True"


def test_a_tree_whose_nodes_share_a_child_is_not_sound():
    model = dmlx.DecisionTreeRegressor(max_depth=2).fit(rows(0)[["age", "amount"]], "amount")
    (tree,), layout = model.trees_, model._binner.layout
    nodes = tree.nodes.copy()
    nodes[1] = nodes[0]  # the root's right child becomes its left child's too
    assert is_sound(tree, layout, 1) and not is_sound(tree._replace(nodes=nodes), layout, 1)


def test_refusals():
    model = dmlx.DecisionTreeRegressor().fit(rows(0), "amount")
    with pytest.raises(dmlx.DmlxError, match="tree must be a whole number from 0 to 0"):
        export_text(model, tree=1)
    with pytest.raises(dmlx.DmlxError, match="Lower max_depth"):
        plot_tree(model, max_depth=None)
    with pytest.raises(dmlx.DmlxError, match="KMeans has no trees"):
        export_text(dmlx.KMeans())
