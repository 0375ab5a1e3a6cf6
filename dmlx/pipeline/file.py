"""Reading a pipeline file so that every error can name its line.

`Document` parses the YAML into plain values, within stated limits, and remembers where each value was written.
`read_pipeline` applies ``--set`` to those values and validates them against the schema, which gives a `PipelineFile`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from dmlx.errors import DmlxError, MissingPathError, ParameterError, RunError, suggestion, without_credentials
from dmlx.pipeline.schema import MAX_ESTIMATORS, MAX_STEPS, PipelineSpec

Place = tuple[str | int, ...]  # the keys and positions that lead to a value

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 200_000
MAX_DIGITS = 100
MAX_SETTINGS = 1000

_CORE = "tag:yaml.org,2002:"
_TYPED = {_CORE + name for name in ("null", "bool", "int", "float")}
_TEXT = {_CORE + name for name in ("str", "timestamp", "value", "merge")}  # a date stays text, as in YAML 1.2
_COLLECTIONS: dict[type, str] = {MappingNode: _CORE + "map", SequenceNode: _CORE + "seq"}
_MAX_MESSAGE_CHARACTERS = 2000
_MAX_QUOTED_CHARACTERS = 80
_TOO_LARGE = (
    "with its aliases written out and its settings applied, the file passes the limit of "
    f"{MAX_VALUES:,} values or {MAX_BYTES:,} characters."
)
_TOO_DEEP = f"the values are nested too deeply: the limit is {MAX_DEPTH} levels, with aliases written out."
# The YAML library raises these for a bad escape, version or number.
_MALFORMED = (YAMLError, ValueError, LookupError, AssertionError, OverflowError)

# Patterns that show the usual causes of a YAML error, on its line or the one before, and the advice for each.
_HINTS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^```": "Remove the code fence.",
    "\xa0": "There is a no-break space here or on the line before: type a plain one.",
    r': +"[^"\n]*" *[^\s#,\]}]': "Put single quotes around SQL that starts with a quoted name.",
}

# Each of these signs announces a key or a value. They are quick to count, while parsing takes 30 s a million values.
_VALUE_SIGN = re.compile(r"[,\[{]|[-?:](?=\s)")

_KEY = r'"[^"]+"|[^".=]+'
_SETTING = re.compile(rf"((?:{_KEY})(?:\.(?:{_KEY}))*)=(.+)", re.DOTALL)
_ONE_SCALAR = re.compile(r"""[\w.+~-]+|"(?:[^"\\]|\\.)*"|'(?:[^']|'')*'""")


class LocatedError(DmlxError):
    """An error that already names its line."""


@dataclass
class Document:
    """The values of a YAML file, and the line of each. Aliases are copied, so no two places share a collection."""

    name: str
    values: Any = None
    origins: dict[tuple[str, ...], str] = field(default_factory=lambda: {(): "line 1"})  # or "--set KEY"
    n_values: int = 0  # so far, in the file and its settings together
    n_characters: int = 0

    @classmethod
    def read(cls, name: str, text: bytes) -> "Document":
        if len(text) > MAX_BYTES:
            raise DmlxError(f"{name} is larger than {MAX_BYTES:,} bytes, the limit for a pipeline file.")
        document = cls(name)
        document.values = _YamlReader(document).read(text, ())
        return document

    def has(self, place: Place) -> bool:
        return _as_strings(place) in self.origins

    def origin(self, place: Place) -> str:
        """Return where the value at `place` was written or, if it is absent, the nearest value around it."""
        while not self.has(place):  # the empty place is always known
            place = place[:-1]
        return self.origins[_as_strings(place)]

    def is_set(self, place: Place) -> bool:
        """Return whether the value comes from ``--set``."""
        return self.origin(place).startswith("--set")

    def error(self, place: Place, message: str) -> LocatedError:
        return _located(self.name, self.origin(place), message)

    def apply(self, setting: str) -> None:
        """Replace or add the one value that ``KEY.KEY=VALUE`` names."""
        if len(setting) > MAX_BYTES:
            raise DmlxError(f"A --set is longer than {MAX_BYTES:,} characters, the limit for a pipeline file.")
        # The key is shown in messages, so it must not be the first part of a URL with a password.
        match = _SETTING.fullmatch(setting)
        if not match or "://" in match[1]:
            raise DmlxError(
                f"--set takes KEY=VALUE, such as evaluate.cv=3 or data.filter=null, not "
                f"{quoted(without_credentials(setting).partition('=')[0])} without a value or with an empty key."
            )
        place = tuple(key.strip('"') for key in re.findall(_KEY, match[1]))
        reader = _YamlReader(self, f"--set {match[1]}")
        text = match[2]
        if len(place) >= MAX_DEPTH:
            raise reader.error(0, _TOO_DEEP)
        self.origins = {known: origin for known, origin in self.origins.items() if known[: len(place)] != place}
        # Anything else, such as SQL with its own quotes, colons and hashes, is meant as it stands.
        is_yaml = text[0] in "[{" or (_ONE_SCALAR.fullmatch(text) and text.strip(".-"))
        if not is_yaml:
            self.n_characters += len(text)
        value = reader.read(text, place) if is_yaml else text
        self.values = reader.with_value(self.values, place, 0, value)
        reader.check_size(0)


@dataclass
class _YamlReader:
    """Converts YAML nodes to plain values for a `Document`, and checks the limits as it goes."""

    document: Document
    setting: str = ""  # the origin of every value, if they do not come from the file
    yaml: YAML = field(default_factory=lambda: YAML(typ="safe", pure=True))

    def origin(self, line: int) -> str:
        return self.setting or f"line {line + 1}"

    def error(self, line: int, message: str) -> LocatedError:
        return _located(self.document.name, self.origin(line), message)

    def read(self, text: bytes | str, place: Place) -> Any:
        self.yaml.max_depth = MAX_DEPTH + 1
        self.yaml.composer.warn_double_anchors = False
        if len(_VALUE_SIGN.findall(_roughly_decoded(text))) > MAX_VALUES:
            raise self.error(0, _TOO_LARGE)
        try:
            root = self.yaml.compose(text)
        except _MALFORMED as error:
            raise self._malformed(error, text) from None  # the library's message quotes the line, credentials and all
        return None if root is None else self._value(root, place, len(place))

    def check_size(self, line: int) -> None:
        if self.document.n_values > MAX_VALUES or self.document.n_characters > MAX_BYTES:
            raise self.error(line, _TOO_LARGE)

    def _malformed(self, error: Any, text: bytes | str) -> DmlxError:
        mark = getattr(error, "problem_mark", None)
        if mark is None:
            cause = str(error).partition("\n")[0]
            return DmlxError(f"{self.setting or self.document.name} is not YAML text in UTF-8 or UTF-16: {cause}")
        if isinstance(error, MaxDepthExceededError):
            return self.error(mark.line, _TOO_DEEP)
        lines = _roughly_decoded(text).splitlines()
        near = "\n".join(line[:1000] for line in lines[max(0, mark.line - 1) : mark.line + 1])
        hint = next((f" {hint}" for sign, hint in _HINTS.items() if re.search(sign, near, re.MULTILINE)), "")
        return self.error(mark.line, f"this is not valid YAML: {error.problem}.{hint}")

    def _value(self, node: Node, place: Place, depth: int) -> Any:
        line = node.start_mark.line
        self.document.n_values += 1
        if depth > MAX_DEPTH:
            raise self.error(line, _TOO_DEEP)
        self.check_size(line)
        if isinstance(node, ScalarNode) and node.tag in _TYPED | _TEXT:
            return self._scalar(node)
        if node.tag != _COLLECTIONS.get(type(node)):
            raise self.error(line, f"this is not valid YAML for a pipeline, which has no use for the tag {node.tag}.")
        if isinstance(node, MappingNode):
            return self._mapping(node, place, depth)
        return [self._entry(item, item, (*place, position), depth) for position, item in enumerate(node.value)]

    def _entry(self, label: Node, node: Node, place: Place, depth: int) -> Any:
        self.document.origins[_as_strings(place)] = self.origin(label.start_mark.line)
        return self._value(node, place, depth + 1)

    def _scalar(self, node: ScalarNode) -> Any:
        self.document.n_characters += len(node.value)
        if node.tag in _TYPED and len(node.value) > MAX_DIGITS:
            problem = f"{quoted(node.value)} is no {str(node.tag).removeprefix(_CORE)} that dmlx can take"
            raise self.error(node.start_mark.line, f"{problem}: the limit is {MAX_DIGITS} digits.")
        try:
            if node.tag in _TEXT:
                # JSON spells a character beyond 16 bits as two escapes, which this joins. One alone is an error.
                return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            return self.yaml.constructor.construct_object(node)
        except _MALFORMED:
            problem = f"{quoted(node.value)} is no {str(node.tag).removeprefix(_CORE)}"
            raise self.error(node.start_mark.line, f"this is not valid YAML: {problem}.") from None

    def _mapping(self, node: MappingNode, place: Place, depth: int) -> dict[Any, Any]:
        """Return a mapping's entries. Direct keys win over those from ``<<``, and earlier sources over later ones."""
        merged: dict[Any, Any] = {}
        direct: dict[Any, Any] = {}
        for label, entry in sorted(node.value, key=lambda pair: pair[0].tag != _CORE + "merge"):
            line = label.start_mark.line
            if not isinstance(label, ScalarNode):
                raise self.error(line, "a key must be a name, not a list or a mapping.")
            if label.tag == _CORE + "merge":
                for source in reversed(entry.value) if isinstance(entry, SequenceNode) else [entry]:
                    if not isinstance(source, MappingNode):
                        raise self.error(line, "this is not valid YAML: << takes a mapping, or a list of them.")
                    merged |= self._value(source, place, depth + 1)
                continue
            key = self._value(label, place, depth)
            if key in direct:
                raise self.error(line, f"this is not valid YAML: the key {key!r} is given twice.")
            direct[key] = self._entry(label, entry, (*place, key), depth)
        return merged | direct

    def with_value(self, outer: Any, place: Sequence[str], depth: int, value: Any) -> Any:
        """Put `value` at `place`, and return `outer`, which is the collection at ``place[:depth]``."""
        self.document.origins.setdefault(tuple(place[:depth]), self.setting)
        if depth == len(place):
            return value
        name = place[depth]
        where = ".".join(place[:depth])
        outer = {} if outer is None else outer
        if not isinstance(outer, dict | list):
            raise self.error(0, f"{where} is a single value, so it has no key {name!r}. Set {where} as a whole.")
        keys = {str(key): key for key in (outer if isinstance(outer, dict) else range(len(outer)))}
        if isinstance(outer, list) and name not in keys:
            raise self.error(0, f"{where} is a list of {len(outer):,}, numbered from 0, so it has no {name!r}.")
        key = keys.get(name, name)
        outer[key] = self.with_value(outer[key] if name in keys else None, place, depth + 1, value)
        return outer


def quoted(value: object) -> str:
    """Return a value of the file as a message shows it: short, and without credentials.

    A mapping may hold a secret under any key, so collections are only named.
    """
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else f"a list of {len(value):,}"
    if isinstance(value, str) and len(value) > _MAX_MESSAGE_CHARACTERS:
        return f"a text of {len(value):,} characters"
    return repr(_abridged(value, _MAX_QUOTED_CHARACTERS) if isinstance(value, str) else value)


def _abridged(text: str, max_length: int) -> str:
    """Shorten a text. Credentials are removed first, since a URL that has been cut can no longer be recognised."""
    text = without_credentials(text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}...{text[-max_length // 2 :]}"


def _located(name: str, origin: str, message: str) -> LocatedError:
    return LocatedError(_abridged(f"{name}, {origin}: {message}", _MAX_MESSAGE_CHARACTERS))


def _roughly_decoded(text: bytes | str) -> str:
    """Decode UTF-8 or UTF-16 just well enough to find ASCII characters in it."""
    return text if isinstance(text, str) else text.replace(b"\0", b"").decode(errors="replace")


def _as_strings(place: Place) -> tuple[str, ...]:
    """Return the keys as text, since YAML reads the key 2020 as a number and the schema reads it as a name."""
    return tuple(map(str, place))


@dataclass(frozen=True)
class PipelineFile:
    """A validated pipeline file: what it says in `spec`, and where it says it in `document`."""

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
    """Read and validate a pipeline file. `settings` are the ``KEY=VALUE`` of ``--set``, which override it."""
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
    return validated(path, document)


def validated(path: Path, document: Document) -> PipelineFile:
    """Return the pipeline that `document` describes. Its local paths start at the folder of `path`."""
    _check_estimator_counts(document)
    try:
        return PipelineFile(path, PipelineSpec.model_validate(document.values), document)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise document.error(first["loc"], _explain(first, document)) from None  # pydantic's message quotes the values


def _check_estimator_counts(document: Document) -> None:
    """Limit the number of estimators. The schema cannot, since it does not look inside a model."""
    estimators = list(_typed_mappings(document.values.get("models"), ("models",)))
    if len(estimators) > MAX_ESTIMATORS:
        counted = f"there are {len(estimators):,} models, steps and nested estimators"
        raise document.error(("models",), f"{counted}, and the limit is {MAX_ESTIMATORS:,}.")
    for place, estimator in estimators:
        steps = estimator.get("steps")
        if isinstance(steps, list) and len(steps) > MAX_STEPS:
            raise document.error((*place, "steps"), f"there are {len(steps):,} steps, and the limit is {MAX_STEPS}.")


def _typed_mappings(value: Any, place: Place) -> Iterator[tuple[Place, dict[Any, Any]]]:
    if isinstance(value, dict) and "type" in value:
        yield place, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _typed_mappings(item, (*place, key))


def _explain(problem: Mapping[str, Any], document: Document) -> str:
    """Return one of pydantic's errors as a sentence about the file."""
    place = problem["loc"]
    kind = problem["type"]
    given = problem["input"]
    section = next((key for key in reversed(place[:-1]) if isinstance(key, str)), None)
    where = "" if section is None else f" in {section!r}"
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
    if kind in ("int_type", "float_type") and isinstance(given, str):
        return " Write a number without quotes or separators."
    return ""


def _keys_at(place: Place) -> list[str]:
    """Return the keys that the section at `place` may have."""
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
