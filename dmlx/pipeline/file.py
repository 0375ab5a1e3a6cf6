"""Reading a pipeline file, so that every complaint can name its line."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from dmlx.errors import DmlxError, MissingPathError, ParameterError, RunError, suggestion
from dmlx.pipeline.document import MAX_BYTES, MAX_SETTINGS, Document, LocatedError, Place, quoted
from dmlx.pipeline.schema import MAX_ESTIMATORS, MAX_STEPS, PipelineSpec


@dataclass(frozen=True)
class PipelineFile:
    path: Path
    spec: PipelineSpec
    document: Document

    @property
    def name(self) -> str:
        return self.spec.name or self.path.stem

    def error(self, place: Place, message: str) -> DmlxError:
        return self.document.error(place, message)

    @contextmanager
    def blaming(self, *place: str | int) -> Iterator[None]:
        """Put the line of `place`, or of the parameter at fault below it, in front of any error from the block."""
        try:
            yield
        except (LocatedError, RunError):
            raise
        except DmlxError as error:
            parameter = (error.parameter,) if isinstance(error, ParameterError) else ()
            raise self.error((*place, *parameter), str(error)) from error


def read_pipeline(path: Path, settings: Sequence[str] | None = None) -> PipelineFile:
    """`settings` are the ``KEY=VALUE`` of ``--set``. They count as if the file said so."""
    if not path.is_file():
        raise MissingPathError(f"No such pipeline file: {path}")
    with path.open("rb") as handle:
        document = Document.read(str(path), handle.read(MAX_BYTES + 1))
    if not isinstance(document.values, dict):
        raise DmlxError(f"{path} must be a YAML mapping with the keys 'data' and 'models'.")
    if len(settings or ()) > MAX_SETTINGS:
        raise DmlxError(f"--set can be given at most {MAX_SETTINGS:,} times.")
    for setting in settings or ():
        document.apply(setting)
    _check_estimator_counts(document)
    try:
        return PipelineFile(path, PipelineSpec.model_validate(document.values), document)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise document.error(first["loc"], _explain(first, document)) from None  # pydantic's message quotes the values


def _check_estimator_counts(document: Document) -> None:
    """The schema does not look inside a model, where estimators can nest to any depth."""
    estimators = list(_typed_mappings(document.values.get("models"), ("models",)))
    if len(estimators) > MAX_ESTIMATORS:
        counted = f"there are {len(estimators):,} models, steps and nested estimators"
        raise document.error(("models",), f"{counted}, and the limit is {MAX_ESTIMATORS:,}.")
    for place, estimator in estimators:
        if isinstance(steps := estimator.get("steps"), list) and len(steps) > MAX_STEPS:
            raise document.error((*place, "steps"), f"there are {len(steps):,} steps, and the limit is {MAX_STEPS}.")


def _typed_mappings(value: Any, place: Place) -> Iterator[tuple[Place, dict[Any, Any]]]:
    if isinstance(value, dict) and "type" in value:
        yield place, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _typed_mappings(item, (*place, key))


def _explain(problem: Mapping[str, Any], document: Document) -> str:
    place, kind, given = problem["loc"], problem["type"], problem["input"]
    where = f" in {place[-2]!r}" if len(place) > 1 else ""
    if kind == "extra_forbidden":
        return f"Unknown key {place[-1]!r}{where}. {suggestion(place[-1], _keys_at(place[:-1]))}"
    if kind == "missing":
        return f"The key {place[-1]!r} is missing{where}."
    name = ".".join(str(part) for length, part in enumerate(place, 1) if document.has(place[:length]))
    if kind == "too_long":
        return f"{name} has {len(given):,} entries, and the limit is {problem['ctx']['max_length']:,}."
    expected = "should be a mapping of keys" if kind in ("model_type", "dict_type") else problem["msg"]
    shown = "empty" if given is None else quoted(given)
    return f"{name or 'The file'}: {expected.removeprefix('Input ')}, but it is {shown}.{_hint(kind, given)}"


def _hint(kind: str, given: Any) -> str:
    if kind == "string_type" and isinstance(given, bool | float):
        return " If that is a name, put it in quotes."
    return (
        " Write a number without quotes or separators."
        if kind in ("int_type", "float_type") and isinstance(given, str)
        else ""
    )


def _keys_at(place: Place) -> list[str]:
    """The keys that the section at `place` may have."""
    section: type[BaseModel] = PipelineSpec
    for key in place:
        if isinstance(key, str) and key in section.model_fields:
            section = next(_sections_in(section.model_fields[key].annotation), section)
    return list(section.model_fields)


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
