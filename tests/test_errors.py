import pickle
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmlx.errors import MissingPathError, forget_credentials, remember_credentials, without_credentials


@contextmanager
def no_known_credentials():
    forget_credentials()
    try:
        yield
    finally:
        forget_credentials()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://AKIA:with/slash+plus@bucket/key", "s3://bucket/key"),
        ("ftp://me:p@ss@host/file", "ftp://host/file"),
        ("https://token@host/a?X-Amz-Signature=1f&b=2", "https://host/a"),
        ("Cannot read https://host/my file?sig=a%2F: gone", "Cannot read https://host/my file: gone"),
        ("url='http://u:p@h/a?t=1', then zip://b::s3://k:s@c/d.", "url='http://h/a', then zip://b::s3://c/d."),
    ],
)
def test_urls_lose_their_user_password_and_query(text, shown):
    assert without_credentials(text) == shown
    assert str(pickle.loads(pickle.dumps(MissingPathError(text)))) == shown


@pytest.mark.parametrize(
    "text",
    [
        "s3://b/part-?.parquet",
        "http://h:8000/a@b",
        "abfs://box@firm.dfs.core.windows.net/a",
        "/data/a?b=1 me@firm",
        "Lost tcp://10.0.0.1:8786. Ask me@firm",
        "Cannot read s3://bucket: ask me@firm",
    ],
)
def test_other_text_is_kept(text):
    assert without_credentials(text) == text


def test_secrets_of_the_environment_and_of_options_are_masked(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-the-environment")
    options = {
        "key": "from-the-options",
        "client_kwargs": {"aws_secret_access_key": "from-below", "region": "eu-west-1"},
    }
    text = "from-the-environment from-the-options from-below eu-west-1"
    assert without_credentials(text, options) == "*** *** *** eu-west-1"


@pytest.mark.parametrize("scheme", ["s3", "https", "sftp"])
@given(st.text("ab17/+=@:?#&% '\"\\é", min_size=1, max_size=6), st.text("ab17/+=@:?#&% '\"\\é", max_size=6))
def test_no_part_of_a_password_shows_whatever_its_characters(scheme, start, end):
    url = f"{scheme}://someone:{start}HIDDEN{end}SECRET@store.example.com/table"
    with no_known_credentials():
        remember_credentials(url)
        assert (
            without_credentials(f"No such file: {url}, or {url!r}.").count(f"{scheme}://store.example.com/table") == 2
        )
        shown = without_credentials(f"{url} {url!r} {start}HIDDEN{end}SECRET")
    assert not [part for part in ("HIDDEN", "SECRET", "someone") if part in shown]


@pytest.mark.parametrize("password", ["7/abc", "8000/abc", "a b", "a@b/c", "a?b=c", "a:b#c"])
def test_a_password_is_found_in_a_url_that_was_never_opened(password):
    assert (
        without_credentials(f"Bad path s3://key:{password}@bucket/t: ask me@firm")
        == "Bad path s3://bucket/t: ask me@firm"
    )


@pytest.mark.parametrize("is_opened", [False, True])
@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("ftp://u:12/ab@localhost:1/x", "ftp://localhost:1/x"),
        ("ftp://u:12/ab@localhost", "ftp://localhost"),
        ("http://u:12/ab@localhost:1/x", "http://localhost:1/x"),
        ("ftp://firm/me:word@localhost:1/x", "ftp://localhost:1/x"),
        ("http://u:p@localhost:1/x?to=a@b&sig=SECRET", "http://localhost:1/x"),
        ("http://u:p@127.0.0.1:1/x?to=a@b.c/SECRET", "http://127.0.0.1:1/x"),
        ("http://token@host?to=a@SECRET", "http://host"),
        ("http://localhost:8000/x?to=a@b/SECRET", "http://localhost:8000/x"),
        ("s3://bucket/at=12:30/user=a@b.c/x", "s3://bucket/at=12:30/user=a@b.c/x"),
    ],
)
def test_rare_forms_of_urls_lose_only_their_credentials(url, shown, is_opened):
    with no_known_credentials():
        if is_opened:
            remember_credentials(url)
        assert without_credentials(f"Cannot read {url}: gone") == f"Cannot read {shown}: gone"
