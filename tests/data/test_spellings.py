import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dmlx
from dmlx.errors import DmlxError
from dmlx.pipeline.advice.survey import survey

RNG = np.random.default_rng(0)
TIMES = pd.Timestamp("2019-01-01") + pd.to_timedelta(RNG.integers(0, 10**8, 300), unit="s")
AMOUNTS = RNG.normal(0, 3000, 300).round(2)


def concern_of(texts, kind="string"):
    table = dmlx.as_table(pa.table({"it": pa.array(texts).cast(kind)}))
    return next(iter(survey(table, ["it"]).concerns), None)


def read(texts, derive, kind="string"):
    return dmlx.as_table(pa.table({"it": pa.array(texts).cast(kind)})).assign(it=derive).to_pandas()["it"]


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%Y-%m-%d %H:%M:%S -0500",
        "%Y/%m/%d %H:%M",
        "%Y%m%d",
        "%Y%m%d%H%M%S",
        "%Y-%m",
        "%m/%d/%Y",
        "%m/%d/%y",
        "%d/%m/%y",
        "%d-%m-%Y",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%Y, %H:%M",
        "%d-%b-%y",
        "%d %B %Y",
        "%b %d, %Y",
        "%B %Y",
        "%A, %B %d, %Y",
        "%a, %d %b %Y %H:%M:%S +0100",
        "%a %b %d %H:%M:%S %Y",
    ],
)
def test_dates_are_read_as_pandas_reads_them(spelling):
    texts = list(TIMES.strftime(spelling))
    zoned = spelling.replace("+02:00", "%z").replace("-0500", "%z").replace("+0100", "%z")
    concern = concern_of([*texts, "", None, "N/A"])
    assert (concern.kind, concern.can_cast) == ("dates as text", True)
    times = pd.to_datetime(read([*texts, "", None, "N/A"], concern.derive), utc=True)
    assert times[:-3].tolist() == pd.to_datetime(texts, format=zoned, utc=True).tolist()
    assert times[-3:].isna().all()
    with pytest.raises(DmlxError, match="soon"):
        read(["soon"], concern.derive)


def test_a_spreadsheets_dates_may_lack_zeros_and_midnight():
    texts = ["1/2/2020 9:05", "12/25/2020", "3/14/2021 23:00"] * 10
    assert read(texts, concern_of(texts).derive).tolist() == pd.to_datetime(texts, format="mixed").tolist()


def test_a_short_year_that_may_come_first_is_not_guessed():
    concern = concern_of(list(TIMES.strftime("%y-%m-%d")))
    assert (concern.derive, {meaning for meaning, _ in concern.alternatives}) == (None, {"day first", "year first"})


@pytest.mark.parametrize("spelling", ["%m/%d/%y", "%d-%b-%y", "%d-%b-%Y"])
@pytest.mark.parametrize("first_year", [1935, 1990])
def test_short_years_stay_in_one_run(spelling, first_year):
    days = pd.date_range(str(first_year), periods=300, freq="83D")
    texts = list(days.strftime(spelling))
    assert pd.to_datetime(read(texts, concern_of(texts).derive)).tolist() == days.tolist()


@pytest.mark.parametrize("unit", ["", " €"])
def test_a_point_before_three_digits_marks_thousands_beside_hundreds(unit):
    amounts = np.arange(100, 9000, 30)
    texts = [f"{amount:,}{unit}".replace(",", ".") for amount in amounts]
    assert read(texts, concern_of(texts).derive).tolist() == amounts.tolist()
    texts = [f"{amount / 1000 + 1:.3f}{unit}" for amount in amounts]
    np.testing.assert_allclose(read(texts, concern_of(texts).derive), amounts / 1000 + 1)


def test_dates_in_two_orders_are_named_and_not_cast():
    concern = concern_of(["25/12/2020", "12/25/2020", "01/02/2020"] * 10)
    assert (concern.kind, concern.derive, concern.drop) == ("dates as text", None, False)


@pytest.mark.parametrize("texts", [["1.2.10", "1.3.11", "2.1.12"], ["40-47-84", "20-32-06"], ["10-24", "25-39"]])
def test_versions_sort_codes_and_ranges_are_no_dates(texts):
    assert concern_of(texts * 20) is None


@pytest.mark.parametrize(
    "write",
    [
        " {:.2f}".format,
        "{:e}".format,
        "{:,.2f}".format,
        "${:,.2f}".format,
        "{:.2f}%".format,
        lambda amount: f"{amount:,.2f} €".translate(str.maketrans(",.", ".,")),
        lambda amount: f"{amount:,.2f}".translate(str.maketrans(",.", " ,")),
    ],
)
def test_numbers_are_read_exactly_and_later_text_is_an_error(write):
    texts = [*map(write, AMOUNTS), "?"]
    derive = concern_of(texts).derive
    np.testing.assert_array_equal(read(texts, derive), [*AMOUNTS, np.nan])
    for later in ("TBD", "1,5.2"):
        with pytest.raises(DmlxError):
            read([later], derive)


def test_text_that_is_stored_as_bytes_is_read_too():
    texts = AMOUNTS.astype(str)
    np.testing.assert_array_equal(read(texts, concern_of(texts, "binary").derive, "binary"), AMOUNTS)
