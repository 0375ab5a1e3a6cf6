"""The manual's examples run, its links lead somewhere, and its API page is complete.

A page's ``python`` blocks run top to bottom in one namespace, in an empty folder. One that needs what a test cannot
have, such as a batch system, is fenced as ``python skip``, and is only compiled. A ``yaml`` block whose first line
is a comment with a file's name is saved under that name.
"""

import inspect
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import dmlx
from dmlx import names
from dmlx.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    """(language, code), where blank lines in front make a traceback give the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    return [(found[1], "\n" * text.count("\n", 0, found.start(2)) + found[2]) for found in FENCE.finditer(text)]


def prose_of(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def follow(page, run_commands=lambda script: None):
    namespace = {"__name__": "example"}
    for language, code in blocks_of(page):
        if language == "python":
            exec(compile(code, page, "exec"), namespace)
        elif language == "python skip":
            compile(code, page, "exec")
        elif language == "yaml" and (named := re.match(r"\s*# (\S+\.yaml)\n", code)):
            Path(named[1]).write_text(code, encoding="utf-8")
        elif language == "sh":
            run_commands(code)
    return namespace


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and "```python" in page.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_the_examples_run(page, empty_folder):
    follow(page)


@pytest.mark.slow
def test_the_tutorial_leads_to_a_monitored_model(empty_folder, shared_scheduler):
    def run_commands(script):
        for _, command, *arguments in (shlex.split(line) for line in script.splitlines() if line.startswith("dmlx ")):
            where = ["--scheduler", shared_scheduler] if command in ("run", "predict") else []
            result = CliRunner().invoke(app, [command, *arguments, *where], catch_exceptions=False)
            assert result.exit_code == 0, result.output

    results = follow(TUTORIAL, run_commands)
    scored = results["scored"]
    assert list(scored)[:6] == ["carrier", "flight", "prediction", "proba_False", "proba_True", "reason_1"]
    assert len(scored) == len(dmlx.read_csv("tomorrow.csv"))
    assert "arr_delay" not in dmlx.load("first/models/boosting.dmlx").input_columns
    assert results["changes"].query("changed").index.tolist() == ["distance"]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_internal_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    assert [link for link in links if "://" not in link and not leads_somewhere(link)] == []


def test_the_api_page_has_every_public_name_and_only_real_parameters():
    mentions = re.findall(r"`(\w+)(?:\(([\w, ]*)\))?`", prose_of(ROOT / "docs" / "api.md"))
    samples = [name for name, value in vars(dmlx.datasets).items() if inspect.getmodule(value) is dmlx.datasets]
    public = {*names.PUBLIC, *dmlx.metrics.__all__, *dmlx.stats.__all__, *samples}
    assert public - {name for name, _ in mentions} == set()
    for name, listed in mentions:
        if listed and name in names.PUBLIC:
            assert set(listed.split(", ")) <= set(inspect.signature(getattr(dmlx, name)).parameters), name
