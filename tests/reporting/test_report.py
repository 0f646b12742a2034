import base64
import copy
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import pyplot
from support import simulate_two_levels

import latentia as lt
from latentia.reporting import report

NAME = "<script>温度\x01</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.mark.parametrize(
    ("model", "image_count"),
    [(lt.HMM(["<b>", "&"], lt.Gaussian()), 8), (lt.structural(level=True), 6)],
    ids=["hmm", "kalman"],
)
def test_report_is_self_contained_and_escapes_names(tmp_path, model, image_count):
    pyplot.close("all")  # Earlier tests in this process may have left figures open.
    fit = lt.fit(model, {NAME: simulate_two_levels()[0]}, starts=1)
    fit.report(tmp_path / "report.html", command="latentia fit <i>.csv")
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "b", "i", "link"}
    for text in (NAME, "latentia fit <i>.csv", f"{fit.bic:.2f}"):
        assert text in page.text
    assert "Not drawn" not in page.text
    assert len(page.sources) >= image_count
    documents = [base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in page.sources]
    assert "<script>温度" in "".join("".join(ElementTree.fromstring(svg).itertext()) for svg in documents)
    assert not pyplot.get_fignums()


def test_failed_plot_is_replaced_by_its_error(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_render_images", lambda plot: [])
    table = {"y": simulate_two_levels()[0], "u": np.sin(np.arange(200))}
    lt.fit(lt.HMM(2, lt.Gaussian(), lt.Logistic(["u"])), table, starts=1).report(tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert text.count("Not drawn") == 1
    assert 'future values of the input "u"' in text


def test_failed_report_keeps_the_existing_file(tmp_path, monkeypatch):
    def raise_memory_error(plot):
        raise MemoryError

    monkeypatch.setattr(report, "_render_svg", raise_memory_error)
    (path := tmp_path / "report.html").write_text("old")
    with pytest.raises(MemoryError):
        lt.fit(lt.HMM(2, lt.Gaussian()), simulate_two_levels()[0], starts=1).report(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_selection_report_has_the_ranking_and_the_best_intervals(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_iterate_sections", lambda fit: [report._Section("", "")])
    counts = np.random.default_rng(0).poisson(9, 400)
    selection = lt.select([lt.HMM(k, lt.Poisson()) for k in (1, 2)], counts, starts=1, tol=1e-4)
    selection.report(tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert f"2 states{selection.scores[1]:.3f}" in text
    assert f"emission.rates[0, 0]{counts.mean():.4g}{np.sqrt(counts.mean() / 400):.4g}" in text
    assert "transitions.matrix" not in text  # A single state's matrix is fixed.
    monkeypatch.setattr("latentia.reporting.summary._MAX_INTERVAL_ROWS", 0)
    copy.deepcopy(selection).report(tmp_path / "report.html")  # A copy has no standard errors yet.
    assert "Not computed" in Page(tmp_path / "report.html").text
