import matplotlib
import pytest
from matplotlib import pyplot


@pytest.fixture(autouse=True)
def use_agg_backend():
    matplotlib.use("Agg")
    yield
    pyplot.close("all")
