"""Reading a pipeline file, so that every complaint can name its line."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from dmlx.errors import DmlxError, MissingPathError, ParameterError, suggestion
from dmlx.pipeline.schema import Pipeline

Place = tuple[str | int, ...]  # the keys and positions that lead to a value

MOST_BYTES = 1_000_000
MOST_VALUES = 200_000  # with aliases expanded


@dataclass(frozen=True)
class PipelineFile:
    path: Path
    spec: Pipeline
    lines: dict[Place, int]

    @property
    def name(self) -> str:
        return self.spec.name or self.path.stem

    def error(self, place: Place, message: str) -> DmlxError:
        return _located(self.path, self.lines, place, message)

    @contextmanager
    def blaming(self, *place: str | int) -> Iterator[None]:
        """Put the line of `place`, or of the parameter at fault below it, in front of any error from the block."""
        try:
            yield
        except _LocatedError:
            raise
        except DmlxError as error:
            parameter = (error.parameter,) if isinstance(error, ParameterError) else ()
            raise self.error((*place, *parameter), str(error)) from error


class _LocatedError(DmlxError):
    """An error that already names its line."""


def read_pipeline(path: Path) -> PipelineFile:
    if not path.is_file():
        raise MissingPathError(f"No such pipeline file: {path}")
    if path.stat().st_size > MOST_BYTES:
        raise DmlxError(f"{path} is larger than {MOST_BYTES:,} bytes, which no pipeline file is.")
    text = path.read_bytes()
    try:
        lines = _lines_of(YAML(typ="safe", pure=True).compose(text), path)
        values = YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError) as error:
        raise _not_yaml(path, error) from error
    if not isinstance(values, dict):
        raise DmlxError(f"{path} must be a YAML mapping with the keys 'data' and 'models'.")
    try:
        return PipelineFile(path, Pipeline.model_validate(values), lines)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise _located(path, lines, first["loc"], _explain(first, lines)) from error


def _lines_of(root: Node | None, path: Path) -> dict[Place, int]:
    lines: dict[Place, int] = {}
    pending: list[tuple[Place, Any, Any]] = [((), root, root)] if root else []
    for n_values, (place, label, node) in enumerate(pending):
        if n_values > MOST_VALUES or len(place) > 50:
            raise DmlxError(f"{path} is nested too deeply, or its aliases expand to too many values.")
        lines[place] = label.start_mark.line + 1
        if isinstance(node, MappingNode):
            pending += [((*place, str(key.value)), key, value) for key, value in node.value]
        elif isinstance(node, SequenceNode):
            pending += [((*place, position), item, item) for position, item in enumerate(node.value)]
        del pending[MOST_VALUES + 2 :]
    return lines


def _located(path: Path, lines: dict[Place, int], place: Place, message: str) -> DmlxError:
    line = next(lines[place[:length]] for length in range(len(place), -1, -1) if place[:length] in lines)
    return _LocatedError(f"{path}, line {line}: {message}")


def _not_yaml(path: Path, error: Exception) -> DmlxError:
    if (mark := getattr(error, "problem_mark", None)) is not None:
        return DmlxError(f"{path}, line {mark.line + 1}: this is not valid YAML: {getattr(error, 'problem', '')}")
    return DmlxError(f"{path} is not YAML text in UTF-8 or UTF-16: {str(error).splitlines()[0]}")


def _explain(problem: Mapping[str, Any], lines: dict[Place, int]) -> str:
    *parents, key = problem["loc"]
    where = f" in {parents[-1]!r}" if parents else ""
    if problem["type"] == "extra_forbidden":
        return f"Unknown key {key!r}{where}. {suggestion(key, _keys_at(tuple(parents)))}"
    if problem["type"] == "missing":
        return f"The key {key!r} is missing{where}."
    name = ".".join(str(part) for length, part in enumerate(problem["loc"], 1) if problem["loc"][:length] in lines)
    expected = "should be a mapping of keys" if problem["type"] in ("model_type", "dict_type") else problem["msg"]
    return f"{name}: {expected.removeprefix('Input ')}, but it is {repr(problem['input'])[:80]}."


def _keys_at(place: Place) -> list[str]:
    """The keys that the section at `place` may have."""
    section: type[BaseModel] = Pipeline
    for key in place:
        if isinstance(key, str) and key in section.model_fields:
            section = next(_sections_in(section.model_fields[key].annotation), section)
    return list(section.model_fields)


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
