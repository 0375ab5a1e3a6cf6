import pickle

import pytest

from dmlx.errors import MissingPathError, without_credentials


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
    ["s3://b/part-?.parquet", "http://h:8000/a@b", "abfs://box@firm.dfs.core.windows.net/a", "/data/a?b=1 me@firm"],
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
