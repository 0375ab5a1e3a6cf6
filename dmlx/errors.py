"""Errors that users can act on. The CLI prints these as one message, without a traceback."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, Literal
from urllib.parse import quote, unquote

_MAX_NAMES_LISTED = 25

# A login is "user:password@" or "token@". A password may hold any character, so it ends at the last @ of its word.
_LOGIN = re.compile(
    r"""\b(?P<scheme>\w++)://
    (?: (?P<user>[^\s/:]*) : (?![\s:]) (?P<password>(?:(?!://)[^\n@])*(?:@(?:(?!://)\S)*)?) @
      | [^\s/:=?][^\s:=?]*+ : (?!//|:) (?:(?!://)\S)+ @ (?=[\w-]++[.:/]\w|\[)  # a user with a /, if a host follows
      | [^\s/]* @ (?![\w-]+\.(?:dfs|blob)\.)  # in Azure's URLs, a container precedes the @
    )""",
    re.VERBOSE,
)
_PORT_AND_MORE = re.compile(r"\d{2,5}(?:[/\s]|[.,:)'\"]+\s)")
_HOST_AND_PATH = re.compile(r"[\w-]+(?:\.[\w-]+)+(?::\d+)?/")
_ANY_HOST = re.compile(r"(?:[\w.-]++|\[[\da-fA-F:]++\])(?:/|:\d)")
_HOST_AND_QUERY = re.compile(
    r"(?:(?<=@)|(?<=://))(?P<host>[\w.-]++)(?P<port>:\d{1,5})?(?:/(?:(?!://)[^\s?@])*+)?\?(?P<name>[\w.%-]++=)?"
)
_BUCKET_SCHEMES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss"}  # whose URLs have no port
# Every repeat stops at the next URL, so that the time is linear in the length of the text.
_WORD = r"(?:(?!://)[^\s?])*+"
_QUERY = re.compile(
    rf"""(?:(://{_WORD}(?: {_WORD}){{0,8}}?)\?[\w.%-]++=|(https?://{_WORD})\?)[^\s'"]*?(?=[:,.)]?(?:[\s'"]|$))"""
)
_SECRET_NAME = re.compile(r"(?:^|_)key(?:_id)?$|secret|token|passw|credential|authorization|connection_string", re.I)
_STORAGE_VARIABLE = re.compile(r"(?:AWS|AZURE|FSSPEC)_(?!.*_(?:FILE|URI|PATH)$)")
_MIN_SECRET_LENGTH = 8  # a shorter one could be any word

# What to show in place of each credential that this process was given.
_replacements: dict[str, str] = {}


class DmlxError(ValueError):
    """Bad input or a refused request. The message names the cause, and contains no credentials."""

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))


class RunError(DmlxError):
    """The cluster, the source files or the run folder failed, whatever was being fitted."""


class RunCancelledError(RunError):
    """Somebody asked the scheduler to end the run."""


class CapacityError(DmlxError):
    """The work needs more memory than the client or a worker has. A larger cluster would take it."""


class MissingPathError(DmlxError, FileNotFoundError):
    """A path leads nowhere."""


class OutputExistsError(DmlxError, FileExistsError):
    """Writing would replace something that nobody asked to replace."""


class ParameterError(DmlxError):
    """One parameter has a bad value. `parameter` lets a pipeline file point at its line."""

    def __init__(self, message: str, parameter: str = "") -> None:
        super().__init__(message)
        self.parameter = parameter


class UnseenCategoryWarning(UserWarning):
    """The rows that were scored have categories which the model did not see in training, and treats as missing.

    Examples
    --------
    >>> import dmlx
    >>> import warnings
    >>> model = dmlx.OneHotEncoder().fit({"carrier": ["UA", "AA"]})
    >>> with warnings.catch_warnings(action="ignore", category=dmlx.UnseenCategoryWarning):
    ...     encoded = model.transform({"carrier": ["DL"]})
    """


def failure_of(error: BaseException) -> Literal["bad input", "failed", "cancelled", "interrupted"]:
    """Return the kind of failure that `error` is. Only bad input is sure to fail again if it is retried."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "interrupted"
    if isinstance(error, RunCancelledError):
        return "cancelled"
    return "bad input" if isinstance(error, DmlxError) and not isinstance(error, RunError) else "failed"


def remember_credentials(url: str, storage_options: Mapping[str, Any] | None = None) -> None:
    """Note the credentials of a URL and its options, so that `without_credentials` finds them in any later text.

    Within a sentence, no pattern can tell where a password with spaces or quotes ends. Within one URL it is known.
    """
    secrets = list(_secrets(storage_options or {}))
    for link in re.split(r"::(?=\w+://)", url):  # fsspec chains URLs in this way
        scheme, _, rest = link.partition("://")
        user, colon, after_user = rest.partition(":")
        after_user = re.sub(r"[\s:]", "_", after_user)  # in a sentence, these could end the URL
        if (span := _login_in(f"{scheme}://{user}{colon}{after_user}")) is not None:
            login = link[span.start : span.stop - 1]
            rest = link[span.stop :]
            _remember(f"://{login}@", "://")
            secrets.append(login.partition(":")[2])
            # A library that ends the password at its first @ takes the remainder for part of the path.
            for at_sign in re.finditer("@", login):
                _remember(f"://{login[at_sign.end() :]}@", "://")
                secrets.append(login[at_sign.end() :])
        query = rest.partition("?")[2]
        if scheme in ("http", "https") and len(query) >= _MIN_SECRET_LENGTH:
            _remember(f"?{query}", "")
    for secret in secrets:
        if len(secret) >= _MIN_SECRET_LENGTH:
            _remember(secret, "***")


def forget_credentials() -> None:
    """Forget all that `remember_credentials` has noted."""
    _replacements.clear()


def _remember(credential: str, replacement: str) -> None:
    spellings = credential, unquote(credential), quote(credential, ":/@?"), repr(credential)[1:-1]
    _replacements.update(dict.fromkeys(spellings, replacement))


def without_credentials(text: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """Return `text` without each URL's user, password and query, and with the secrets of the environment masked.

    The secrets of `storage_options`, and all that `remember_credentials` has seen, are masked too.
    """
    environment = {name: value for name, value in os.environ.items() if _STORAGE_VARIABLE.match(name)}
    secrets = dict.fromkeys([*_secrets(environment), *_secrets(storage_options or {})], "***")
    replacements = secrets | _replacements.copy()
    # The parts of URLs go first, since a masked password would hide them.
    for credential in sorted(replacements, key=lambda known: (replacements[known] == "***", -len(known))):
        text = text.replace(credential, replacements[credential])
    if "://" not in text:
        return text
    kept, position = [], 0
    while (login := _login_in(text, position)) is not None:
        kept.append(text[position : login.start])
        position = login.stop
    return _QUERY.sub(lambda query: query[1] or query[2], "".join([*kept, text[position:]]))


def _login_in(text: str, position: int = 0) -> slice | None:
    """Find the next login of a URL, with its @. ``http://host:8000/a@b`` has a port instead."""
    while login := _LOGIN.search(text, position):
        position = login.end("scheme") + len("://")
        may_have_port = login["scheme"] not in _BUCKET_SCHEMES and _PORT_AND_MORE.match(login["password"] or "")
        if may_have_port and (" " in login["password"] or not _is_host_after(login)):
            continue
        if (end := _end_before_query(login, position)) > position:
            return slice(position, end)
    return None


def _is_host_after(login: re.Match[str]) -> bool:
    """Whether what looks like a port is rather the start of a password."""
    return not login["scheme"].startswith("http") or bool(_ANY_HOST.match(login.string, login.end()))


def _end_before_query(login: re.Match[str], start: int) -> int:
    """Return where the host begins. That is before the match's last @, if that one belongs to the URL's query."""
    is_web = login["scheme"].startswith("http")
    ends_at_host = _HOST_AND_PATH.match(login.string, login.end())
    for match in _HOST_AND_QUERY.finditer(login.string, start, login.end()):
        is_surely_host = "." in match["host"] or match["host"].startswith("localhost")
        may_be_host = match.start() > start and (match["port"] or not ends_at_host)
        if (is_surely_host and (is_web or match["name"])) or (may_be_host and is_web and match["name"]):
            return match.start()
    return login.end()


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH and _SECRET_NAME.search(str(name)):
            yield value


def suggestion(name: object, valid: Iterable[str]) -> str:
    """Return a sentence that offers the nearest valid name, or lists the choices."""
    choices = list(valid)
    by_folded = {choice.casefold(): choice for choice in choices}
    if nearest := get_close_matches(str(name).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    listed = ", ".join(map(repr, choices[:_MAX_NAMES_LISTED]))
    return f"Choose from: {listed}{', ...' if len(choices) > _MAX_NAMES_LISTED else '.'}"


def unknown(what: str, name: object, valid: Iterable[str]) -> DmlxError:
    """Return the error for a name that is not among `valid`."""
    return DmlxError(f"Unknown {what} {name!r}. {suggestion(name, valid)}")
