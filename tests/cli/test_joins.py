"""Pipeline files with several tables: the run, its record, and scoring from fresh tables."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dmlx
from dmlx import DmlxError
from dmlx.pipeline import checks, preparation
from dmlx.pipeline.data_section import for_raw_rows
from tests.cli.calling import as_json, invoke

PIPELINE = """\
tables:
  people: {path: people.csv, options: {decimal_separator: ",", delim: ";"}}
  labels: labels.parquet
  orders:
    path: orders.parquet
    steps:
      - filter: price > 1
      - {aggregate: {price: sum(price), items: count(*)}, by: [customer, day]}
data:
  path: offers.parquet
  steps:
    - {join: labels, on: offer, how: inner}
    - filter: y IS NOT NULL
    - {join: people, left_on: customer, right_on: code}
    - join_history: orders
      on: customer
      time: day
      window: [7 days, 30 days]
      aggregates: {spend: sum(price), most: max(items)}
  derive: {ratio: size_right / size}
  target: y
  features: [ratio, spend_30_days]
  save: true
models: {linear: {type: LinearRegression}}
evaluate: {cv: 2, n_resamples: 0}
"""
TABLES = ["--table", "people=people.csv", "--table", "orders=orders.parquet"]


def write_tables(home):
    random = np.random.default_rng(0)

    def rows(n_rows, **columns):
        days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(60, size=n_rows), "D")
        customers = [f"{number:02}" for number in random.integers(12, size=n_rows)]
        return pd.DataFrame({"customer": customers, "day": days.date, **columns})

    rows(80, offer=range(80), size=random.uniform(1, 2, 80)).to_parquet(home / "offers.parquet")
    rows(300, price=random.uniform(0, 9, 300)).to_parquet(home / "orders.parquet")
    pd.DataFrame({"offer": range(60), "y": random.normal(size=60)}).to_parquet(home / "labels.parquet")
    (home / "people.csv").write_text("code;size\n" + "".join(f"{number:02};{number},5\n" for number in range(11)))
    (home / "p.yaml").write_text(PIPELINE)


def features_by_pandas(home):
    offers = pd.read_parquet(home / "offers.parquet")
    pairs = offers.merge(pd.read_parquet(home / "orders.parquet").query("price > 1"), on="customer")
    ages = (pd.to_datetime(pairs["day_x"]) - pd.to_datetime(pairs["day_y"])).dt.days
    spend = pairs[ages.between(1, 30)].groupby("offer")["price"].sum()
    sizes = offers["customer"].map({f"{number:02}": number + 0.5 for number in range(11)})
    return pd.DataFrame({"ratio": sizes / offers["size"], "spend_30_days": spend})


@pytest.fixture(scope="module")
def finished(tmp_path_factory, shared_scheduler):
    home = tmp_path_factory.mktemp("joins")
    write_tables(home)
    result = invoke("run", str(home / "p.yaml"), "--out", str(home / "run"), "--scheduler", shared_scheduler)
    assert result.exit_code == 0, result.output
    features = features_by_pandas(home)
    model = dmlx.LinearRegression().fit(features[:60], pd.read_parquet(home / "labels.parquet")["y"])
    return home, result.output, model.predict(features)


@pytest.fixture
def folder(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished[0], tmp_path / "home"))


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    write_tables(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_a_run_records_its_tables_and_unmatched_rows(finished, folder):
    record = json.loads(Path("run/run.json").read_text())
    assert {name: table["stored_rows"] for name, table in record["tables"].items()} == {
        "people": 11,
        "labels": 60,
        "orders": 300,
    }
    assert len({table["fingerprint"] for table in record["tables"].values()}) == 3
    assert [(join["table"], join["rows"]) for join in record["joins"]] == [
        ("labels", 80),
        ("people", 60),
        ("orders", 60),
    ]
    for text in (finished[1], Path("run/report.html").read_text()):
        assert "20 of 80 rows (25.0%) have no match in labels." in text
        assert "these folds also train on later rows" in " ".join(text.split())
    prepared = pd.read_parquet("run/prepared")
    assert_allclose(prepared[["ratio", "spend_30_days"]], features_by_pandas(Path())[:60])
    Path("again.yaml").write_text(json.dumps(record["pipeline"]))
    assert preparation.prepare(Path("again.yaml")).table.to_arrow() == dmlx.read_parquet("run/prepared").to_arrow()


@pytest.mark.slow
def test_a_changed_further_table_is_not_the_same_run(dmlx_command):
    assert "already finished" in dmlx_command("run", "p.yaml", "--out", "run", "--resume")[1]
    pd.read_parquet("orders.parquet")[1:].to_parquet("orders.parquet")
    status, output = dmlx_command("run", "p.yaml", "--out", "run", "--resume")
    assert status and "the table 'orders' changed" in output


@pytest.mark.slow
def test_predict_repeats_the_steps_for_rows_without_labels(finished, dmlx_command):
    Path("labels.parquet").unlink()
    arguments = ["predict", "run/models/linear.dmlx", "offers.parquet", "--keep", "offer", "--out", "scores"]
    status, output = dmlx_command(*arguments, *TABLES)
    assert status == 0 and "have no match in people" in output
    scores = pd.read_parquet("scores")
    assert scores["offer"].tolist() == list(range(80))
    assert_allclose(scores["prediction"], finished[2])
    assert "also needs the table 'orders'. Give --table orders=PATH" in dmlx_command(*arguments, *TABLES[:2])[1]
    assert "input data is there" in dmlx_command(*arguments[:-1], ".", "--overwrite", *TABLES)[1]


@pytest.mark.slow
def test_python_scores_tables_of_any_kind(finished, folder):
    model = dmlx.load("run/models/linear.dmlx")
    offers = dmlx.read_parquet("offers.parquet").to_pandas().assign(size_right="other", spend_30_days=0)
    orders = dmlx.read_parquet("orders.parquet").to_pandas()
    Path("few.csv").write_text("code;size\n10;10,5\n")  # alone, this code looks like a number
    scores = dmlx.predict(
        model, offers, keep="size_right", tables={"people": "people.csv", "orders": orders}
    ).to_pandas()
    assert_allclose(scores["prediction"], finished[2])
    assert set(scores["size_right"]) == {"other"}
    is_tenth = offers["customer"] == "10"
    scores = dmlx.predict(model, offers[is_tenth], tables={"people": "few.csv", "orders": orders}).to_pandas()
    assert_allclose(scores["prediction"], finished[2][is_tenth])
    with pytest.raises(DmlxError, match="needs the column 'price', which the table 'orders' lacks"):
        dmlx.predict(model, offers, tables={"people": "people.csv", "orders": orders.drop(columns="price")})
    with pytest.raises(DmlxError, match=r"Call dmlx.predict\(model, X, tables="):
        model.predict(offers)
    with pytest.raises(DmlxError, match=r"cannot be exported to ONNX.*left join with people"):
        dmlx.to_onnx(model)


@pytest.mark.slow
def test_a_model_holds_its_steps_and_no_path(folder):
    content = Path("run/models/linear.dmlx").read_bytes()
    assert not any(word in content for word in (b".parquet", b".csv", b"max(items)"))
    # Only the record for `dmlx evaluate` names the table of labels.
    model = dmlx.load("run/models/linear.dmlx")
    del model[-1].training_
    dmlx.save(model, "bare.dmlx")
    assert b"labels" not in Path("bare.dmlx").read_bytes()
    details = as_json("inspect", "run/models/linear.dmlx")["details"]
    assert details["The table orders"]["step 2"] == "aggregate by customer, day: price = sum(price)"


def saved_model(steps, features, tables="{}"):
    Path("q.yaml").write_text(
        f"tables: {tables}\n"
        f"data: {{path: orders.parquet, steps: {steps}, target: y, features: {features}}}\n"
        "models: {linear: {type: LinearRegression}}"
    )
    run = preparation.prepare(Path("q.yaml"))
    fitted = dmlx.LinearRegression().fit(run.table.select([*run.features, "y"]), "y")
    dmlx.save(for_raw_rows(run.file, run.tables, run.table, fitted), "model.dmlx")
    return dmlx.load("model.dmlx"), fitted, pd.read_parquet("orders.parquet")


def test_an_aggregated_model_scores_each_group(unfinished):
    steps = "[{filter: price > 3}, {aggregate: {n: count(*), y: sum(price)}, by: customer}, {filter: y > 100}]"
    model, fitted, orders = saved_model(steps, "[n]")
    counts = orders.query("price > 3").groupby("customer", sort=False).size().to_frame("n")
    scores = dmlx.predict(model, orders, keep="customer").to_pandas()
    assert scores["customer"].tolist() == counts.index.tolist()
    assert_allclose(scores["prediction"], fitted.predict(counts))
    with pytest.raises(DmlxError, match="Cannot keep 'day'"):
        dmlx.predict(model, orders, keep="day")


@pytest.mark.slow
def test_a_joined_aggregate_of_the_target_is_a_leak_and_a_history_is_not(unfinished):
    Path("q.yaml").write_text("""
tables:
  past: orders.parquet
  means: {path: ./orders.parquet, steps: [{aggregate: {mean: avg(price), n: count(*)}, by: customer}]}
data:
  path: orders.parquet
  steps:
    - {join: means, on: customer}
    - {join_history: past, on: customer, time: day, aggregates: {lag: last(price)}}
    - derive: {wave: sin(price * 99)}
  derive: {ratio: lag / mean, constant: "1"}
  target: price
models: {linear: {type: LinearRegression}}
""")
    leaks = checks.suspected_leaks(preparation.prepare(Path("q.yaml")))
    assert [leak.column for leak in leaks] == ["mean", "wave", "ratio"]


@pytest.mark.slow
def test_fresh_times_in_another_zone_give_the_same_history(unfinished):
    orders = pd.read_parquet("orders.parquet")
    events = orders.assign(day=pd.to_datetime(orders["day"]).dt.tz_localize("Asia/Tokyo"))
    events.to_parquet("events.parquet")
    events.to_csv("events.csv", index=False)  # which is read in UTC, where each event is a day earlier
    steps = "[{join_history: events, on: customer, time: day, aggregates: {n: count(*)}}, {derive: {y: price}}]"
    model, _, _ = saved_model(steps, "[n]", tables="{events: events.parquet}")
    expected = dmlx.predict(model, orders, tables={"events": events}).to_arrow()
    assert dmlx.predict(model, orders, tables={"events": "events.csv"}).to_arrow() == expected
    with pytest.raises(DmlxError, match="had the time zone Asia/Tokyo when the model was fitted, but has no time zone"):
        dmlx.predict(model, orders, tables={"events": orders})
    with pytest.raises(DmlxError, match="joins or aggregates its rows first"):
        dmlx.cross_validate(model, orders, "price")


def test_a_model_of_only_derived_steps_is_an_ordinary_one(unfinished):
    model, fitted, orders = saved_model("[{derive: {y: price, price: sqrt(price)}}, {derive: {x: price + 1}}]", "[x]")
    assert_allclose(model.predict(orders[["price"]]), fitted.predict(pd.DataFrame({"x": orders["price"] ** 0.5 + 1})))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("join: people", "join: peple", "line 14: There is no table 'peple'.*Did you mean 'people'"),
        ("join_history: orders", "join_history: data", "line 15: .*give its path another name"),
        ("- filter: price > 1", "- {join: orders, on: day}", "line 7: .*only those that are above it"),
        ("      on: customer", "      on: offer", "line 16: In the join's right table: .*'offer'"),
        ("      time: day", "      tim: day", "line 17: Unknown key 'tim' in 'steps'. Did you mean 'time'"),
        ("      time: day", "      how: inner", "line 17: A step of join_history has no use for 'how'"),
        ("      time: day", "      filter: day", "line 15: .*has join_history and filter"),
        ("[7 days, 30 days]", "3 months", "line 18: window must be a duration"),
        ("most: max(items)}", "\n        most: max(item)}", "line 20: In the aggregate 'most'.*Did you mean 'items'"),
        ("labels.parquet", "none.parquet", "line 3: .*none.parquet"),
    ],
)
def test_a_mistake_in_a_step_has_its_line(unfinished, old, new, message):
    Path("p.yaml").write_text(PIPELINE.replace(old, new))
    with pytest.raises(DmlxError, match=message):
        preparation.prepare(Path("p.yaml"))


@pytest.mark.slow
def test_check_counts_matches_and_finds_a_repeated_key(unfinished):
    assert [join["unmatched"] for join in as_json("check", "p.yaml")["joins"]][:1] == [20]
    Path("people.csv").write_text("code;size\n01;1,5\n01;2,5\n")
    assert invoke("check", "p.yaml", "--quick").exit_code == 0
    assert "line 14: The right table has several rows with code = '01'" in invoke("check", "p.yaml").output


@pytest.mark.slow
def test_coupon_redemptions_from_raw_tables_to_scores(reference_data, shared_scheduler, tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(reference_data / "complete_journey", tmp_path / "data", copy_function=shutil.copyfile)
    )
    Path().chmod(0o755)
    example = shutil.copy(Path(__file__).parents[2] / "pipelines/complete-journey/redemptions.yaml", ".")
    metrics = as_json("run", example, "--out", "run", "--scheduler", shared_scheduler)["models"]["logistic"]
    assert metrics["folds"]["in_time"] and metrics["scores"]["roc_auc"]["mean"] > 0.7

    # The last campaign is scored from tables that end where it starts.
    redemptions = pd.read_parquet("coupon_redemptions.parquet")
    redemptions[redemptions["redemption_date"].astype(str) < "2017-12-28"].to_parquet("known.parquet")
    campaigns = pd.read_parquet("campaigns.parquet")
    campaigns.query("campaign_id == '23'").to_parquet("last.parquet")
    files = {"descriptions": "campaign_descriptions", "demographics": "demographics", "purchases": "transactions"}
    tables = [f"--table={name}={file}.parquet" for name, file in (files | {"redemptions": "known"}).items()]
    as_json("predict", "run/models/logistic.dmlx", "last.parquet", "--keep=household_id", "--out=scores", *tables)
    scores = pd.read_parquet("scores")
    # The data ends four days into this campaign, so it has too few redemptions to judge the scores by.
    prepared = preparation.prepare(Path(example), ["data.filter=campaign_id = '23'"]).table.to_arrow()
    assert scores["household_id"].tolist() == campaigns.query("campaign_id == '23'")["household_id"].tolist()
    expected = dmlx.load("run/models/logistic.dmlx")[1:].predict_proba(prepared)[:, 1]
    assert scores["proba_True"].tolist() == expected.tolist()


@pytest.mark.slow
def test_a_file_may_only_prepare_a_table(unfinished):
    steps = [{"aggregate": {"orders": "count(*)", "last": "max(day)"}, "by": "customer"}, {"select": "orders"}]
    result = dmlx.run({"data": {"path": "orders.parquet", "steps": steps, "save": True}}, out="run")
    assert "prepared and saved" in str(result)
    assert pd.read_parquet("run/prepared").sum().to_dict() == {"orders": 300}
