from pathlib import Path

import pytest

import dmlx
from tests.monitoring.loans import PIPELINE, loans


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    home = tmp_path_factory.mktemp("loans")
    loans(1500, 0).to_parquet(home / "old.parquet")
    loans(1000, 1, "2024-10-05").to_parquet(home / "new.parquet")
    (home / "loans.yaml").write_text(PIPELINE)
    dmlx.run(home / "loans.yaml", home / "run")
    return home


@pytest.fixture
def home(finished_run, monkeypatch):
    """The working folder has a finished run, its data `old.parquet`, and later rows in `new.parquet`."""
    monkeypatch.chdir(finished_run)
    return Path()
