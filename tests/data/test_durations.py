from datetime import timedelta

import pytest

from dmlx import DmlxError
from dmlx.data.durations import parse_duration

HOURS = {"7 days": 168, "1 Day": 24, "2 weeks": 336, "1w2d": 216, "90 min": 1.5, "1.5 hours": 1.5, "1H": 1, "0 s": 0}


def test_texts_and_timedeltas_are_read():
    for text, hours in HOURS.items():
        assert parse_duration(text, "gap") == parse_duration(timedelta(hours=hours), "gap") == timedelta(hours=hours)


@pytest.mark.parametrize("value", ["3 months", "1 year", "1M", "P1M", "7", 7, "1,5 days", "-1 days", timedelta(-1), ""])
def test_what_has_no_clear_length_is_refused(value):
    with pytest.raises(DmlxError, match="gap must be a duration"):
        parse_duration(value, "gap")
