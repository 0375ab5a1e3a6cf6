"""Settings that ``dmlx init`` offers as comments, since only the user knows whether they fit the question."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.columns import holds
from dmlx.pipeline import identifiers
from dmlx.pipeline.spellings import quoted
from dmlx.pipeline.survey import Survey, numbers_of

_ORIGIN_WORDS = {"birth", "birthday", "birthdate", "born", "dob", "built", "founded", "model", "renovated"}
_FEWEST_TIMES, _FEWEST_GROUPS, _FEWEST_UNNAMED_GROUPS = 3, 10, 100
_ID_TEXT = r"^[\w-]*([A-Za-z][\w-]*\d|\d[\w-]*[A-Za-z])[\w-]*$"


class Offer(NamedTuple):
    key: str  # as for --set
    value: Any
    reason: str


class Offers(NamedTuple):
    time: Offer | None
    groups: Offer | None
    categorical: Offer | None

    @property
    def made(self) -> list[Offer]:
        return [offer for offer in self if offer]


def offers_for(survey: Survey, features: Sequence[str], n_folds: int) -> Offers:
    """Offer folds in time, folds of whole groups, and categories for the numbers that are codes."""
    flags = {concern.column for concern in survey.concerns if concern.kind == "id"}
    names = set(survey.sample.column_names) - flags
    columns = {name: survey.sample[name] for name in features if name in names}
    return Offers(_time(survey, columns, n_folds), _groups(survey, columns), _categorical(survey, columns))


def _time(survey: Survey, columns: dict[str, pa.ChunkedArray], n_folds: int) -> Offer | None:
    times = [name for name, values in columns.items() if _holds_times(name, values)]
    if not times:
        return None

    def drawbacks(name: str) -> tuple[float, ...]:
        is_origin = bool(_ORIGIN_WORDS.intersection(identifiers.words_of(name)))
        is_number = holds(columns[name].type) == "numbers"
        # Of several years, the latest is the likeliest to be the row's own.
        earliness = -numbers_of(columns[name].drop_null()).mean() if is_number else 0.0
        return is_origin, _has_gaps(survey, name), is_number, earliness

    name = min(times, key=drawbacks)
    splitter = {"type": "TimeSeriesSplit", "column": name, "n_splits": min(n_folds, _n_distinct(columns[name]) - 1)}
    reason = (
        f"The table has a time, {name!r}. Shuffled folds train on later rows than they score, so if the model will "
        "predict the future, use folds in time instead."
    )
    return Offer("evaluate.cv", splitter, reason + _remarks(survey, name, times))


def _holds_times(name: str, values: pa.ChunkedArray) -> bool:
    """A year in which something was built or born says nothing of when its row was recorded."""
    if holds(values.type) == "numbers" and not _ORIGIN_WORDS.intersection(identifiers.words_of(name)):
        return identifiers.are_times(name, numbers_of(values.drop_null())) and _n_distinct(values) >= _FEWEST_TIMES
    return holds(values.type) == "timestamps" and _n_distinct(values) >= _FEWEST_TIMES


def _groups(survey: Survey, columns: dict[str, pa.ChunkedArray]) -> Offer | None:
    ids = [name for name, values in columns.items() if _holds_ids(name, values)]
    if not ids or len(columns) < 2:
        return None

    def drawbacks(name: str) -> tuple[int, ...]:
        is_unnamed = not identifiers.is_named_as_entity(name)
        return is_unnamed, not identifiers.names_a_subject(name), _has_gaps(survey, name), -_n_distinct(columns[name])

    name = min(ids, key=drawbacks)
    reason = (
        f"The id {name!r} repeats, and is a feature. If the model will meet only new ids, make it the groups instead, "
        "with a number of folds as evaluate.cv, so that each id's rows stay in one fold."
    )
    if name in survey.beyond_trees:
        reason += " Take it out of the trees' steps too."
    return Offer("data.groups", name, reason + _remarks(survey, name, ids))


def _holds_ids(name: str, values: pa.ChunkedArray) -> bool:
    if identifiers.is_named_as_entity(name):
        return (holds(values.type) == "text" or _holds_whole_numbers(values)) and _n_distinct(values) >= _FEWEST_GROUPS
    if not pa.types.is_string(values.type) or _n_distinct(values) < _FEWEST_UNNAMED_GROUPS:
        return False
    return not identifiers.is_named_as_code(name) and pc.mean(pc.match_substring_regex(values, _ID_TEXT)).as_py() > 0.9


def _categorical(survey: Survey, columns: dict[str, pa.ChunkedArray]) -> Offer | None:
    codes = [
        name
        for name, values in columns.items()
        if identifiers.is_named_as_code(name)
        and survey.description.at[name, "kind"] == "ordered"
        and _holds_whole_numbers(values)
        and _n_distinct(values) > 2
    ]
    if not codes:
        return None
    reason = f"Models take {', '.join(map(repr, codes))} for amounts. If their order means nothing, try categories."
    return Offer("data.categorical", codes, reason)


def _remarks(survey: Survey, name: str, candidates: list[str]) -> str:
    remarks = f" First filter the rows by {quoted(name)} IS NOT NULL." if _has_gaps(survey, name) else ""
    if others := [repr(other) for other in candidates if other != name]:
        remarks += f" Other such columns: {', '.join(others[:5])}."
    return remarks


def _has_gaps(survey: Survey, name: str) -> bool:
    return bool(survey.description.at[name, "missing"] or survey.sample[name].null_count)


def _holds_whole_numbers(values: pa.ChunkedArray) -> bool:
    return holds(values.type) == "numbers" and identifiers.are_whole(numbers_of(values.drop_null()))


def _n_distinct(values: pa.ChunkedArray) -> int:
    return pc.count_distinct(values).as_py()
