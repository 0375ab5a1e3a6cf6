"""RegistryClient as the scheduler lists them, and as its dashboard shows them."""

import json
import math
import os
import re
import shutil
import subprocess
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster

import dmlx
from dmlx import engine
from dmlx.cluster import registry, status
from dmlx.cluster.clients import profiling
from dmlx.cluster.runs import RegistryClient, RunCancelledError
from dmlx.engine.connection import page_link
from dmlx.errors import RunError
from tests.waiting import eventually, fetch

HOSTILE = '"><script>document.title="taken"</script>{{7*7}}'


@pytest.fixture
def browser(tmp_path):
    """Gives a page's document once its scripts have had some seconds."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    flags = ["headless", "dump-dom", "virtual-time-budget=3500", f"user-data-dir={tmp_path / 'user'}", *quiet.split()]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []

    def document(url):
        command = [program, *(f"--{flag}" for flag in flags), url]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout

    return document


def test_a_status_has_steps_curves_and_notes():
    tracker = status.Tracker()
    with engine.listening(tracker.update), engine.span("pipeline"), engine.span("boosted"):
        for fold in ("fold 1", "fold 2"):
            with engine.span(fold), engine.span("Estimator"):
                engine.report_note("One plan.")
                for step, loss in enumerate([0.7, math.nan, 0.5]):
                    engine.report_point("loss", step, loss)
        with engine.span("all rows"):
            engine.compute([engine.stage("some-work")(abs, 1)])
            summary = tracker.summary()
    assert [(step["path"], step["state"], step["stage"], step["done"]) for step in summary["steps"]] == [
        ([], "running", "", 0),
        (["boosted"], "running", "", 0),
        (["boosted", "fold 1"], "done", "", 0),
        (["boosted", "fold 2"], "done", "", 0),
        (["boosted", "all rows"], "running", "some-work", 1),
    ]
    assert [curve["points"] for curve in summary["curves"]] == [[(0, 0.7), (2, 0.5)]] * 2
    assert summary["notes"] == ["boosted: One plan."]


def test_a_status_marks_plans_and_shows_a_loop_in_place_of_its_passes():
    tracker = status.Tracker()

    def rounds(rows, finished):
        engine.report_note("Plan: spread.")
        engine.report_note("Suspected leak.")
        engine.compute([engine.stage("one-pass")(abs, 1)])
        yield tracker.summary()

    with engine.listening(tracker.update), engine.span("pipeline"), engine.span("model"):
        (summary,) = engine.iterate("rounds", rounds, None, total=5)
    assert (summary["steps"][-1]["stage"], summary["steps"][-1]["total"]) == ("rounds", 5)
    assert summary["notes"] == ["model: Plan: spread.", "model: Suspected leak."]
    assert summary["plans"] == ["model: Plan: spread."]


def test_the_preload_module_adds_the_page_before_any_command():
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = {"preload": ["dmlx.engine.board"]}
    with LocalCluster(
        n_workers=0, processes=False, protocol="tcp://", scheduler_kwargs=options, **addresses
    ) as cluster:
        assert "<title>dmlx runs</title>" in fetch(cluster.dashboard_link.replace("/status", "/dmlx"))


def test_a_status_stays_small():
    tracker = status.Tracker()
    with engine.listening(tracker.update), engine.span("pipeline"), engine.span("model"):
        for fold in range(500):
            with engine.span(f"fold {fold}"):
                engine.report_note(f"{fold} " * 2000)
                engine.report_point("loss", 0, 1)
        for step in range(10_000):
            engine.report_point("loss", step, -step)
    summary = tracker.summary()
    sizes = [len(summary[part]) for part in ("steps", "curves", "notes")]
    assert sizes == [status.MAX_STEPS, status.MAX_CURVES, status.MAX_NOTES]
    assert len(json.dumps(summary)) < 100_000
    *spaced, last = (step for step, _ in summary["curves"][0]["points"])
    assert (spaced, last) == (list(range(0, 10_000, 128)), 9999)


def test_only_the_latest_ended_runs_are_kept(empty, monkeypatch):
    monkeypatch.setattr(registry, "MAX_ENDED", 2)
    runs = RegistryClient(empty)
    long = runs.enter("long", None)
    for name in "abcd":
        with runs.driving(runs.enter(name, None)):
            assert runs.status(long)["state"] == "starting"
    assert [run["name"] for run in runs.statuses()] == ["d", "c", "long"]
    with pytest.raises(dmlx.DmlxError, match="Unknown run 'nonsense'"):
        runs.status("nonsense")


def test_cancelling_stops_one_run_and_its_tasks(empty):
    runs = RegistryClient(empty)
    first, second = runs.enter("twin", None), runs.enter("twin", None)

    def drive(run_id):
        with runs.driving(run_id), engine.span("twin"):
            return engine.compute_one(engine.stage("test")(abs, -1))

    with ThreadPoolExecutor() as pool:
        results = [pool.submit(drive, run_id) for run_id in (first, second)]
        eventually(lambda: len(empty.workers.scheduler.tasks) == 2)
        assert [step["state"] for step in runs.cancel(first)["steps"]] == ["stopped"]
        eventually(lambda: len(empty.workers.scheduler.tasks) == 1)
        empty.workers.scale(1)
    assert (type(results[0].exception()), results[1].result()) == (RunCancelledError, 1)
    assert [runs.cancel(run_id)["state"] for run_id in (first, second)] == ["cancelled", "done"]


def test_a_run_whose_client_goes_away_is_lost(empty):
    runs = RegistryClient(empty)
    run_id = runs.enter("orphan", None)
    with Client(empty.scheduler.address) as other:
        runs.call("attach", run_id=run_id, client=other.id)
    *_, last = runs.follow(run_id)
    assert (last["state"], "--resume" in last["error"]) == ("lost", True)


def test_a_worker_that_joins_with_another_dmlx_stops_the_run(cluster, monkeypatch):
    runs = RegistryClient(cluster)
    with pytest.raises(RunError, match="Install dmlx 99"), runs.driving(run_id := runs.enter("mixed", None)):
        monkeypatch.setattr(dmlx, "__version__", "99")
        eventually(lambda: engine.compute([]))
    assert runs.status(run_id)["state"] == "failed"


@pytest.mark.filterwarnings("always")
def test_no_credentials_reach_the_registry(empty, monkeypatch, recwarn):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "swordfish-1")
    runs, url = RegistryClient(empty), "s3://me:swordfish-2@bucket/run?token=swordfish-3"
    with pytest.raises(KeyError), runs.driving(runs.enter(url, url)), engine.span("run"), engine.span(url):
        engine.report_note(url)
        warnings.warn(f"slow {url}", stacklevel=1)
        raise KeyError(f"{url} swordfish-1")
    for shown in (json.dumps(runs.statuses()), fetch(page_link(empty))):
        assert "swordfish" not in shown
        assert "KeyError" in shown and "Warning: slow s3://bucket/run" in shown


def test_the_page_shows_control_characters_as_escapes(empty):
    runs = RegistryClient(empty)
    text = "left\u202eright\x1b"
    with pytest.raises(dmlx.DmlxError), runs.driving(runs.enter(text, text)), engine.span("run"), engine.span(text):
        engine.report_point(text, 0, 1.0)
        raise dmlx.DmlxError(f"{text}\nsecond line")
    page = fetch(page_link(empty))
    assert not {"\u202e", "\x1b"} & set(page)
    assert "left\\u202eright\\x1b\nsecond line" in page


@pytest.mark.slow
def test_the_page_is_linked_and_live_and_keeps_text_as_text(empty, browser):
    runs = RegistryClient(empty)
    assert '<a href="dmlx">' in fetch(empty.dashboard_link)
    with (
        pytest.raises(dmlx.DmlxError),
        runs.driving(runs.enter(HOSTILE, HOSTILE)) as tracker,
        engine.span("pipeline"),
        engine.span(HOSTILE),
    ):
        engine.report_note(HOSTILE)
        tracker.add_score(HOSTILE, "f1", 0.5, None, math.nan)
        for step in range(3):
            engine.report_point(HOSTILE, step, 1 / 2**step)
        raise dmlx.DmlxError(HOSTILE)
    # Each request finds a new run, so a page that shows two has fetched itself again.
    handler = empty.workers.scheduler.plugins[registry.HANDLER]
    empty.workers.scheduler.http_application.log_request = lambda _: handler.enter("later run", None, "host")
    page = browser(page_link(empty))
    assert page.count("later run") >= 2
    assert "<title>dmlx runs</title>" in page
    assert len(re.findall(r"&gt;&lt;script&gt;document.title=\"taken\"&lt;/script&gt;\{\{7\*7}}", page)) >= 7
    assert 'points="0.0,0.0 0.0,0.0 150.0,73.3 300.0,110.0"' in page


@pytest.mark.slow
def test_the_performance_report_draws_itself_offline(empty, browser, tmp_path):
    empty.workers.scale(1)
    with profiling((tmp_path / "profile.html").write_text):
        engine.compute_one(engine.stage("some-work")(abs, 1))
    page = browser((tmp_path / "profile.html").as_uri())
    assert '<div class="bk-Tabs' in page
    assert "some-work" in page
    assert not re.search(r'<(script|link)[^<>]* (src|href)="http', page)


def test_a_slow_call_from_python_is_listed_with_its_workers_shares_and_a_quick_one_is_not(cluster):
    runs = RegistryClient(cluster)

    def listed(name):
        return [run for run in runs.statuses() if run["name"] == name]

    def is_shared():
        engine.compute([engine.stage("some-work")(time.sleep, 0.005) for _ in range(8)])
        return [run for run in listed("slow") if len(run["shares"]) == 2]

    with engine.tuning.override(post_seconds=60), engine.span("quick"):
        engine.report_point("loss", 1, 0.5)
    with engine.tuning.override(post_seconds=0.01), engine.listed_as("slow"), engine.span("fold 1"):
        engine.report_score("f1", 0.5)
        eventually(is_shared)
    (run,) = listed("slow")
    assert (run["state"], listed("quick")) == ("done", [])
    assert (run["steps"][-1]["path"], run["steps"][-1]["scores"]) == (["slow", "fold 1"], {"f1": 0.5})
    assert run["shares"].keys() == cluster.nthreads().keys()
    assert sum(run["shares"].values()) == pytest.approx(1, abs=1e-3)


def test_calls_from_python_do_not_displace_ended_commands(empty, monkeypatch):
    monkeypatch.setattr(registry, "MAX_ENDED", 1)
    runs = RegistryClient(empty)
    for name, call_seconds in [("command", None), ("first", 0.0), ("second", 0.0)]:
        with runs.driving(runs.enter(name, None, call_seconds)):
            pass
    assert [run["name"] for run in runs.statuses()] == ["second", "command"]
