import subprocess
import sys
from dataclasses import dataclass

import pytest

import latentia as lt
from latentia.inference.results import Result
from latentia.reporting import registry
from latentia.reporting.plots.figure import FigureSpecification
from latentia.reporting.summary import format_text_summary

MODEL = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])


def test_new_model_type_overrides_its_description_and_inherits_its_tables():
    class CustomHMM(lt.HMM):
        pass

    registry.describe_structure.register(CustomHMM, lambda model: "A custom model")
    actual = format_text_summary(CustomHMM(2, MODEL.emission, MODEL.transitions, MODEL.initial)).splitlines()
    assert actual == ["A custom model", *format_text_summary(MODEL).splitlines()[1:]]


def test_new_result_type_is_plotted_once_it_is_registered():
    @dataclass(frozen=True, eq=False)
    class ChangePoints(Result):
        rows: list

    def list_change_point_plots(result):
        return {"changes": lambda columns: FigureSpecification([lambda ax: ax.plot(result.rows)])}

    result = ChangePoints(MODEL, MODEL.filter([0.0, 5.0, 0.0]).data, [1, 2])
    with pytest.raises(lt.ModelError, match="of type ChangePoints"):
        lt.plot(result)
    registry.list_result_plots.register(ChangePoints, list_change_point_plots)
    assert lt.plot(result).axes[0].lines[0].get_ydata().tolist() == [1, 2]


def test_summaries_do_not_import_matplotlib():
    code = (
        "import sys, latentia as lt; from latentia.reporting.summary import format_text_summary; "
        "format_text_summary(lt.HMM(2, lt.Gaussian())); format_text_summary(lt.structural()); "
        "print('matplotlib' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
