"""The benchmark sweep draws its cases fairly, and judges them against the right peer."""

import pytest

from benchmarks.sweep import results
from benchmarks.sweep.cases import COLUMNS, FAMILIES, INTERFACES, ROWS, case_numbers, draw_case
from benchmarks.sweep.results import Outcome, Timing


def test_a_case_depends_on_its_seed_and_number_alone():
    boosting = case_numbers(["boosting"], 3)
    assert set(boosting) < set(case_numbers(list(FAMILIES)))
    cases = [draw_case(1, number) for number in boosting]
    assert cases[::-1] == [draw_case(1, number) for number in reversed(boosting)]
    assert all(case.shape != draw_case(2, case.number).shape for case in cases)


def test_cases_span_the_ranges():
    cases = [draw_case(0, number) for number in case_numbers(["linear"], 100)]
    shapes = [case.shape for case in cases]
    rows = [shape.rows for shape in shapes]
    columns = [shape.columns for shape in shapes]
    assert ROWS[0] <= min(rows) < 2 * ROWS[0] and ROWS[1] / 2 < max(rows) <= ROWS[1]
    assert min(columns) == COLUMNS[0] and COLUMNS[1] / 2 < max(columns) <= COLUMNS[1]
    assert any(shape.levels for shape in shapes) and any(shape.density < 0.05 for shape in shapes)
    assert {shape.dtype for shape in shapes} == {"float32", "float64"}
    assert {case.interface for case in cases} == set(INTERFACES)
    assert {case.task for case in cases} == set(FAMILIES["linear"].tasks)


@pytest.mark.parametrize(
    ("peers", "ratio", "passes"),
    [
        ({"careless": Timing(1, 0.7), "good": Timing(8, 0.795), "slow": Timing(20, 0.8)}, 4, True),
        ({"careless": Timing(1, 0.5), "nearer": Timing(3, 0.7)}, 1.5, False),
        ({"better": Timing(10, 0.9)}, 5, False),
        ({"stopped": Timing(10), "failed": Timing(error="no")}, 5, True),
        ({"failed": Timing(error="no")}, None, False),
    ],
)
def test_the_ratio_is_against_the_fastest_peer_that_scores_as_well(peers, ratio, passes, tmp_path):
    outcome = Outcome(draw_case(0, 200), {"dmlx": Timing(2, 0.8)} | peers)
    assert outcome.ratio == ratio
    assert results.meets_targets("boosting", [outcome]) == passes
    results.save([outcome], tmp_path / "sweep.json", one_thread=False)
    assert results.load([tmp_path / "sweep.json"], one_thread=False) == [outcome]
