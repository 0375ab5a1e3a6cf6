import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from dmlx.errors import DmlxError
from dmlx.pipeline.data_section import data_paths
from dmlx.pipeline.file import MAX_BYTES, MAX_DEPTH, Document, read_pipeline

PIPELINE = """\
data:
  path: rows.parquet
  target: good
  features: [size, age]
models:
  a: &shared {type: LogisticRegression, C: 2}
  v1.5: *shared
  c:
    C: 3
    <<: *shared
"""
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12)
FRAGMENTS = st.sampled_from(
    [
        *"\n\t\0 :-?,[]{}#&*!|>'\"%@`=~",
        *("!!int ", "!!bool ", "!!float ", "!!binary ", "!!set ", "!!python/object:os.sep ", "!!map ", "!!str "),
        *("<<: ", "*shared", "&shared ", "? [a]: ", "---\n", "%YAML 1.3\n---\n", "2020-13-45", "0o_", "0x_", "._"),
        *('"\\ud800"', '"\\UFFFFFFFF"', "9" * 5000, "1: ", "null: ", "\n  ", "\ufeff"),
    ]
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("pipelines") / "p.yaml"

    def call(text, *settings):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_pipeline(path, settings)

    return call


def test_aliases_and_merges_read_as_the_yaml_library_reads_them(read):
    text = PIPELINE + "  d: {<<: [{C: 7, tol: 1e-3}, *shared], 1: .inf}\n"
    assert Document.read("p", text.encode()).values == YAML(typ="safe", pure=True).load(text)
    assert read(PIPELINE).document.origin(("models", "c", "C")) == "line 9"


def test_a_date_is_a_name(read):
    assert read(PIPELINE.replace("age", "2020-13-01, 2020")).spec.data.features == ["size", "2020-13-01", "2020"]


@given(VALUES)
def test_json_reads_as_json(value):
    assert Document.read("p", json.dumps(value).encode()).values == value


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(PIPELINE)), st.integers(0, 12), FRAGMENTS), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused_by_name(read, edits):
    text = PIPELINE
    for start, length, fragment in edits:
        text = text[:start] + fragment + text[start + length :]
    try:
        assert read(text).spec.data.path
    except DmlxError as error:
        assert "p.yaml" in str(error)


@given(st.binary(max_size=40))
def test_arbitrary_bytes_are_refused(read, content):
    with pytest.raises(DmlxError, match=r"p\.yaml"):
        read(content)


@given(st.sampled_from(["data", "data.features.1", "data.derive", "models.a", "evaluate", "diagnostics.a"]), VALUES)
def test_any_value_at_any_key_is_read_or_blamed_on_its_setting(read, key, value):
    try:
        assert read(PIPELINE, f"{key}={json.dumps(value)}").document.is_set(tuple(key.split(".")))
    except DmlxError as error:
        assert f"p.yaml, --set {key}: " in str(error)


@given(st.lists(FRAGMENTS | st.sampled_from(["data", "models", ".", "a"]), max_size=6).map("".join))
def test_a_setting_changes_nothing_but_its_key(read, value):
    with suppress(DmlxError):
        assert read(PIPELINE, f"models.a.C={value}").spec.data == read(PIPELINE).spec.data


def doubling(first, line, levels=40):
    return f"k0: &k0 {first}\n" + "".join(f"k{n + 1}: &k{n + 1} {line.replace('@', f'*k{n}')}\n" for n in range(levels))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PIPELINE + "#" * MAX_BYTES, "larger than 1,000,000 bytes"),
        ("a: " + "[" * 100_000, "line 1: the values are nested too deeply: the limit is 50"),
        ("a: &a {<<: *a}", "nested too deeply"),
        (doubling("[]", "[@]", MAX_DEPTH + 1), "nested too deeply"),
        (doubling("[]", "[@, @]"), "limit of 200,000 values"),
        (doubling("{}", "{<<: [@, @]}"), "limit of 200,000 values"),
        (doubling("x" * 10_000, "[@, @]", 8), "1,000,000 characters"),
        ("seed: " + "9" * 5000, "the limit is 100 digits"),
        ("seed: 0x" + "f" * 300, "the limit is 100 digits"),
        ("a: [" + "1," * 400_000 + "]", "limit of 200,000 values"),
        (("a:\n" + "-\n" * 240_000).encode("utf-16"), "limit of 200,000 values"),
        (PIPELINE + "".join(f"  m{n}: *shared\n" for n in range(2000)), "line 5: models has 2,003 entries, .* 500"),
        (PIPELINE + "  d: {type: A, steps: [" + "*shared," * 5000 + "]}", "5,004 models, steps and nested"),
        (PIPELINE + "evaluate: {metrics: [" + "f1," * 501 + "]}", "evaluate.metrics has 501 entries"),
        (PIPELINE + "  d: {type: A, steps: [" + "*shared," * 101 + "]}", "line 11: there are 101 steps"),
        (PIPELINE.replace("rows.parquet", "[" + "a," * 10_001 + "]"), "data.path has 10,001 entries"),
    ],
    ids=range(16),
)
def test_past_a_limit_the_file_is_refused(read, text, words):
    with pytest.raises(DmlxError, match=words):
        read(text)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("good", "1.10", "line 3: data.target: .* put it in quotes"),
        ("data:", "seed: '7'\ndata:", "line 1: seed: .* without quotes"),
        ("data:", "```yaml\ndata:", "line 1: .* code fence"),
        ("  target", "\ttarget", "line 3: .* not tabs"),
        ("path: ", "path:\xa0", "no-break space"),
        ("  target", '  filter: "unit price" > 5\n  target', "line 3: .* single quotes"),
    ],
)
def test_a_slip_of_typing_or_pasting_is_explained(read, old, new, words):
    with pytest.raises(DmlxError, match=words):
        read(PIPELINE.replace(old, new))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["seed=1"] * 1001, "at most 1,000 times"),
        (["seed=" + "9" * 400], "--set seed: .* 100 digits"),
        (["name=" + "a b" * 200_000] * 2, "1,000,000 characters"),
        (["data.drop=[" + "a," * 300_000 + "]"], "200,000 values"),
    ],
    ids=range(4),
)
def test_settings_count_towards_the_limits(read, settings, words):
    with pytest.raises(DmlxError, match=words):
        read(PIPELINE, *settings)


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        ("seed: URL", None),
        ("seed: !!int URL", None),
        ("seed: [URL]", None),
        ("seed: {password: swordfish}", None),
        ("seed: URL: x", None),
        ("URL: 1", None),
        ("", "seed=URL"),
        ("", "URL"),
    ],
)
def test_no_refusal_shows_a_password(read, line, setting):
    url = f"s3://me:{'swordfish=' * 9}@bucket/swordless"
    with pytest.raises(DmlxError) as raised:
        read(PIPELINE + line.replace("URL", url), *([setting.replace("URL", url)] if setting else []))
    assert "fish" not in str(raised.value)
    assert raised.value.__cause__ is None


def test_the_limits_leave_room_for_wide_tables_and_deep_models(read):
    names = [f"feature_{number}" for number in range(2000)]
    assert read(PIPELINE.replace("size, age", ", ".join(names))).spec.data.features == names
    assert Document.read("p", b"[" * MAX_DEPTH + b"1" + b"]" * MAX_DEPTH).values


def test_settings_replace_and_add_values_and_leave_aliases_alone(read):
    spec = read(PIPELINE, 'models."v1.5".C=0.5', "evaluate.cv=3", "data.features.1=x", "seed=1", "seed=2").spec
    assert [model.C for model in spec.models.values()] == [2, 0.5, 3]
    assert (spec.evaluate.cv, spec.data.features, spec.seed) == (3, ["size", "x"], 2)


@pytest.mark.parametrize(
    ("text", "value"),
    [("null", None), ("1e-3", 0.001), ("true", True), ("'007'", "007"), ("[a, 1]", ["a", 1]), ("{a: 1}", {"a": 1})]
    + [(text, text) for text in ("\"a b\" = 'c: d' # e", "*.parquet", "s3://bucket/key", "-", "2020-01-01")],
)
def test_a_setting_is_yaml_or_else_text_as_it_stands(read, text, value):
    assert read(PIPELINE, f"models.a.given={text}").spec.models["a"].given == value


def test_a_path_that_is_set_is_relative_to_the_working_folder(read):
    file = read(PIPELINE)
    assert data_paths(file) == [str(file.path.parent / "rows.parquet")]
    assert data_paths(read(PIPELINE, "data.path=other.parquet")) == ["other.parquet"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("seed", "takes KEY=VALUE"),
        ("seed=", "takes KEY=VALUE"),
        ("data..path=x", "takes KEY=VALUE"),
        ("evalute.cv=3", "--set evalute.cv: Unknown key 'evalute'. Did you mean 'evaluate'"),
        ("models.b.C=3", "--set models.b.C: The key 'type' is missing in 'b'"),
        ("seed=-1", "--set seed: seed: should be greater"),
        ("data.target.x=1", "data.target is a single value"),
        ("data.features.2=x", "list of 2"),
        ("data.features=[a", "--set data.features: this is not valid YAML"),
        ("a." * 5000 + "a=1", "nested too deeply"),
    ],
    ids=range(10),
)
def test_a_bad_setting_is_named(read, setting, words):
    with pytest.raises(DmlxError, match=words):
        read(PIPELINE, setting)
