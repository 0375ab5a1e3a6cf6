import base64
import re
import warnings
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmlx.plots.drawing import draw, shortened, width_of
from dmlx.plots.specs import Bars, DiagramBranch, Facts, HistogramChart, Intervals, Lines, Listing, Matrix, TreeDiagram
from dmlx.report.page import Code, Report, Scoreboard, Section, render
from dmlx.report.verdict import Conclusion

AWKWARD = ['"><script>', "{{ 7*7 }}", "$x^{$", "_a\x00\x1b\u202e", "价格 🙂", "long" * 300]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.text += text


def charts_named(name):
    one = np.ones(1)
    return [
        Lines(name, name, name, {name: (np.array([name]), one)}),
        Bars(name, name, [name], one),
        Intervals(name, name, [name], one, one - 1, one + 1),
        HistogramChart(name, name, name, np.arange(5.0)),
        Matrix(name, name, name, [name], np.ones((1, 1))),
        TreeDiagram(name, [DiagramBranch(1, name, name), DiagramBranch(1, name, name)]),
    ]


def page_named(name):
    board = Scoreboard(name, [[(name, name)] * 2] * 2, {name: "means"})
    tables = [Facts(name, {name: name}), Listing(name, pd.DataFrame({name: [name]})), board, Code(name, "<b>")]
    return render(Report(name, name, [Conclusion(name, [name])], [Section(name, name, [*charts_named(name), *tables])]))


@pytest.fixture(scope="module")
def plain_tags():
    return Page(page_named("plain")).tags


@pytest.mark.parametrize("name", AWKWARD, ids=lambda name: ascii(name[:12]))
def test_names_stay_text_in_the_page_and_in_every_chart(name, plain_tags):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        page = Page(html := page_named(name))
    shown = name if name.isprintable() else r"_a\x00\x1b\u202e"
    assert page.tags == plain_tags and not {"script", "link"} & page.tags
    assert page.text.count(shown) > 20 and "<b>" in page.text
    charts = [ElementTree.fromstring(base64.b64decode(code)) for code in re.findall(r'base64,([^"]+)', html)]
    assert len(charts) == 6
    assert all(any(shown[:10] in text for text in chart.itertext()) for chart in charts)


def test_a_figure_that_is_drawn_later_reads_no_mathematics():
    assert draw(*charts_named("$x^{$"))._repr_png_().startswith(b"\x89PNG")


def test_a_long_table_is_cut_and_says_so():
    html = render(Report("", "", [], [Section("", "", [Listing("", pd.DataFrame({"n": range(5000)}))])]))
    assert html.count("<tr>") == 201 and "The first 200 of 5,000 rows." in html


@given(st.text(), st.integers(4, 30))
def test_a_shortened_label_fits(text, most):
    assert width_of(label := shortened(text, most)) <= most
    assert label == text or "…" in label or not text.isprintable()


def test_long_names_keep_both_ends():
    assert shortened("mean_of_the_sensor_readings_17", 16) == "mean_of_th…gs_17"
