"""The report of a whole run."""

import html
import json
import re

import pyarrow.parquet as pq
import pytest

from dmlx.pipeline import folder, preparation, record, runner
from tests.helpers import mixed_table

PIPELINE = """\
data: {path: rows.parquet, target: amount, features: [size, age, colour, day], filter: age > 20}
models:
  stump: {type: DecisionTreeRegressor, max_depth: 1}
  tree: {type: DecisionTreeRegressor, max_depth: 4}
  clusters: {type: KMeans, n_clusters: 2, standardize: true}
evaluate: {cv: 5, n_resamples: 100}
bootstrap:
  share: {statistic: mean, column: member, n_resamples: 50}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    pq.write_table(mixed_table(800), root / "rows.parquet")
    (root / "pipeline.yaml").write_text(PIPELINE)
    prepared = preparation.prepare(root / "pipeline.yaml", ["evaluate.cv=2"])
    with folder.opened(prepared, root / "run") as destination:
        runner.execute(prepared, destination)
    return root / "run"


def read(run, name):
    text = (run / name).read_text(encoding="utf-8")
    return json.loads(text) if name.endswith(".json") else text


def test_the_page_opens_with_the_verdict_of_metrics_json(run):
    metrics, page = read(run, "metrics.json"), html.unescape(read(run, "report.html"))
    trees, clusters = metrics["verdict"]["standings"]
    assert (trees["winner"], trees["models"], clusters["winner"]) == ("tree", ["tree", "stump"], None)
    assert trees["leads"][0]["low"] == pytest.approx(metrics["differences"][0]["low"])
    answers = re.findall(r"<h2>(.*)</h2>\s*<p>(.*)</p>", page.partition("<nav>")[0])
    assert [" ".join(answer) for answer in answers] == metrics["verdict"]["sentence"].splitlines()


def test_the_page_has_what_the_run_has_and_fetches_nothing(run):
    page = read(run, "report.html")
    captions = html.unescape("\n".join(re.findall("<figcaption>(.*)</figcaption>", page)))
    titles = ["Columns", "Each score", "in each resample", "The tree's first", "Residuals by prediction", "Centres"]
    assert [title for title in [*titles, "mean(member)"] if title not in captions] == []
    profiled = re.findall(r'<tr><td class="text">(\w+)</td>', page.split("<figcaption>Columns")[1].split("</table>")[0])
    assert profiled == ["amount", "size", "age", "colour", "day", "member"]
    assert all(link.startswith(("#part-", "data:image/")) for link in re.findall(r'(?:src|href)="([^"]*)', page))


def test_the_pipeline_on_the_page_is_the_one_that_ran(run, tmp_path):
    page, recorded = read(run, "report.html"), read(run, "run.json")
    _, pipeline = map(html.unescape, re.findall(r"<pre[^>]*>(.*?)</pre>", page, re.DOTALL))
    (tmp_path / "again.yaml").write_text(pipeline)
    again = record.resolved_pipeline(preparation.prepare(tmp_path / "again.yaml"))
    assert again == recorded["pipeline"] and again["evaluate"]["cv"] == 2
    assert recorded["input"]["fingerprint"] in page and recorded["versions"]["numba"] in page
