import inspect
import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from dmlx import names
from dmlx.errors import DmlxError
from dmlx.pipeline.file import Document
from dmlx.pipeline.json_schema import json_schema, schema_text
from dmlx.pipeline.preparation import prepare
from dmlx.pipeline.record import resolved_pipeline

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT / "docs" / "pipeline.schema.json"
FLIGHTS = ROOT / "pipelines" / "flights.yaml"


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json.loads(PUBLISHED.read_bytes()))


def values_of(path, *settings):
    document = Document.read(path.name, path.read_bytes())
    for setting in settings:
        document.apply(setting)
    return document.values


def test_the_published_schema_is_current():
    Draft202012Validator.check_schema(json_schema())
    is_current = json.loads(PUBLISHED.read_bytes()) == json.loads(schema_text()) == json_schema()
    assert is_current, "Run: dmlx schema > docs/pipeline.schema.json"


@pytest.mark.parametrize("path", sorted((ROOT / "pipelines").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_example_fits_as_it_is_written_and_as_it_is_recorded(validator, path):
    validator.validate(values_of(path))
    validator.validate(resolved_pipeline(prepare(path)))


@pytest.mark.parametrize("name", names.ESTIMATORS)
def test_a_parameters_schema_allows_all_that_its_rule_does(validator, name):
    kind, properties = names.resolve(name), validator.schema["$defs"][name]["properties"]
    for key, parameter in inspect.signature(kind).parameters.items():
        own = validator.evolve(schema=properties[key] | {"$defs": validator.schema["$defs"]})
        for value in (parameter.default, None, True, -1, 0, 1, 3, 0.5, 1.0, 2.5, "auto", ["a"], [2], {"a": 1}):
            assert own.is_valid(value) or not kind._rules[key].accepts(value), (key, value)


def test_the_readers_short_forms_fit(validator):
    short = ["data.features=month", "name=2020", "diagnostics.forest={learning_curve: true, bias_variance: null}"]
    assert prepare(FLIGHTS, short).features == ["month"]
    validator.validate(values_of(FLIGHTS, *short))


@pytest.mark.parametrize(
    "setting",
    [
        "evalute.cv=3",
        "data={target: late}",
        "data.features=[]",
        "seed=-1",
        "models.forest.type=Forest",
        "models.forest={n_estimators: 5}",
        "models.forest.n_estimator=5",
        "models.forest.n_estimators=0",
        "models.forest.criterion=squared_error",
        "models.boosting.learning_rate=fast",
        "models.logistic.steps=[{type: SimpleImputer, strategy: mode}]",
        "models.bag={type: BaggingClassifier, estimator: {type: LinearSVC, C: -1}}",
        "evaluate.cv=1",
        "evaluate.cv={type: KFold, folds: 3}",
        "diagnostics.forest.validation_curve={param_name: max_depth}",
        "bootstrap.b={statistic: average, column: distance}",
        "bootstrap.b={statistic: mean, colum: distance}",
        "bootstrap.b={statistic: mean, column: distance, method: normal}",
    ],
)
def test_the_schema_and_the_reader_both_refuse(validator, setting):
    assert not validator.is_valid(values_of(FLIGHTS, setting))
    with pytest.raises(DmlxError, match="--set"):
        prepare(FLIGHTS, [setting])
