import io
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib import dates, pyplot
from matplotlib.text import Text
from scipy import stats
from support import simulate_two_levels

import latentia as lt
from latentia.io import large
from latentia.reporting.plots import sources, style
from latentia.reporting.plots.dispatch import list_plots

Y, STATES = simulate_two_levels()
MODEL = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.95, 0.05], [0.05, 0.95]], [0.5, 0.5])
LOCAL_LEVEL = lt.LinearGaussian(dynamics=1, observation=1, dynamics_cov=1, observation_cov=1)
DAYS = pd.date_range("2020-01-01", periods=200)
OPERATIONS = ("filter", "smooth", "predictive", "residuals")
FORMULA = r"$\notacommand$"


def get_pixel_colors(ax, x, y):
    """Return the rendered RGBA values at points in data coordinates."""
    ax.figure.canvas.draw()
    image = np.asarray(ax.figure.canvas.buffer_rgba())[::-1] / 255
    pixel_columns, pixel_rows = ax.transData.transform(np.column_stack(np.broadcast_arrays(x, y))).astype(int).T
    return image[pixel_rows, pixel_columns]


def test_every_fit_plot_renders_names_as_literal_text():
    frame = pd.DataFrame({FORMULA: np.where(np.arange(200) % 50, Y, np.nan)}, index=DAYS)
    fit = lt.fit(lt.HMM([FORMULA, "_b"], lt.Gaussian()), frame, starts=1)
    fit = pickle.loads(pickle.dumps(fit))
    for kind in list_plots(fit):
        figure = lt.plot(fit, kind)
        figure.draw_without_rendering()  # Fails if a name is read as a formula.
        assert figure.number in pyplot.get_fignums()
        texts = {text.get_text() for text in figure.findobj(Text)}
        assert kind == "convergence" or any(FORMULA in text for text in texts)
        assert kind not in ("series", "densities", "transitions", "portrait") or "_b" in texts


RESULTS = {
    **{f"hmm {operation}": partial(getattr(MODEL, operation), Y) for operation in (*OPERATIONS, "decode")},
    **{f"kalman {operation}": partial(getattr(LOCAL_LEVEL, operation), Y) for operation in OPERATIONS},
    "hmm forecast": partial(MODEL.forecast, Y, steps=3),
    "kalman forecast": partial(LOCAL_LEVEL.forecast, Y, steps=3),
    "hmm sample": partial(MODEL.sample, 20, seed=0),
    "kalman sample": partial(LOCAL_LEVEL.sample, 20, seed=0),
}


def test_every_result_and_model_draws_in_given_axes():
    subjects = [*(create_result() for create_result in RESULTS.values()), MODEL, LOCAL_LEVEL]
    figure, axes = pyplot.subplots(len(subjects))
    for subject, ax in zip(subjects, axes, strict=True):
        assert lt.plot(subject, ax=ax) is figure
        assert ax.has_data()
    assert pyplot.get_fignums() == [figure.number]


@pytest.mark.parametrize("name", RESULTS)
def test_result_pickles_with_its_data(name):
    result = RESULTS[name]()
    copy = pickle.loads(pickle.dumps(result))
    assert copy.model == result.model
    assert pd.DataFrame(copy.get_columns()).equals(pd.DataFrame(result.get_columns()))


def test_shading_follows_interleaved_sequences():
    shuffled = np.arange(200).reshape(2, 100).T.ravel()
    frame = pd.DataFrame({"id": np.arange(200) // 100, "y": Y}).iloc[shuffled]
    series, path = lt.plot(MODEL.decode(lt.Data(frame, by="id"))).axes
    actual = series.lines[-1].get_ydata()
    assert np.array_equal(actual, np.insert(Y, 100, np.nan), equal_nan=True)
    segment_centers = np.arange(10, 200, 20)
    assert get_pixel_colors(path, segment_centers, 0.5) == pytest.approx(
        style.get_state_colors(2)[STATES[segment_centers]], abs=0.01
    )


def test_long_series_is_downsampled_and_keeps_its_extremes():
    y = np.tile(Y, 1000)
    y[[12_345, 150_001]], y[50_000:60_000] = (40, -30), np.nan
    figure = lt.plot(MODEL.smooth(y))
    x, actual = figure.axes[0].lines[-1].get_data()
    assert len(x) <= 6000
    assert (np.nanmax(actual), np.nanmin(actual)) == (40, -30)
    assert x[np.nanargmax(actual)] == pytest.approx(12_345, abs=len(y) / 1500)
    assert np.isnan(actual[(x > 50_200) & (x < 59_800)]).all()
    points = lt.plot(MODEL.decode(y), "portrait").axes[0].collections[0].get_offsets()
    assert len(points) < 1000
    assert (points.max(), points.min()) == (40, -30)


def test_only_isolated_rows_are_points():
    dots, _ = lt.plot(MODEL.decode([0, 0, np.nan, 5, np.nan, 1, 2])).axes[0].lines
    assert dots.get_xydata().tolist() == [[3, 5]]
    assert len(lt.plot(MODEL.decode(np.zeros(5000))).axes[0].lines) == 1


@pytest.mark.parametrize(
    "data",
    [
        pd.Series(Y, DAYS),
        pd.Series(Y, DAYS.to_period()),
        pd.Series(Y, DAYS.tz_localize("Europe/Paris")),
        lt.Data({"day": DAYS.to_numpy(), "y": Y}, time="day"),
    ],
    ids=["index", "periods", "zoned", "column"],
)
def test_axis_shows_dates(data):
    _, ax = pyplot.subplots()
    lt.plot(MODEL.filter(data), ax=ax)
    assert ax.lines[-1].get_xdata() == pytest.approx(dates.date2num(DAYS))


def test_forecast_continues_from_the_last_date_with_its_quantiles():
    forecast = MODEL.forecast(pd.Series(Y, DAYS), steps=5)
    ax = lt.plot(forecast).axes[0]
    assert ax.lines[0].get_xdata()[-1] == dates.date2num(DAYS[-1])
    assert ax.lines[-1].get_xdata() == pytest.approx(dates.date2num(DAYS[-1]) + np.arange(1, 6))
    outer_band = ax.collections[0].get_paths()[0].vertices[:, 1]
    bounds = forecast.quantile([0.025, 0.975])
    assert (outer_band.min(), outer_band.max()) == pytest.approx((bounds.min(), bounds.max()))
    holidays = MODEL.forecast(pd.Series(Y, DAYS).drop(DAYS[150]), steps=5)
    assert lt.plot(holidays).axes[0].lines[-1].get_xdata() == pytest.approx(ax.lines[-1].get_xdata())


def test_forecast_after_irregular_times_counts_rows():
    seconds = np.append(np.random.default_rng(0).integers(80_000, size=199), 0)
    times = DAYS + pd.to_timedelta(seconds, unit="s")
    assert lt.plot(MODEL.forecast(pd.Series(Y, times), steps=5)).axes[0].get_xlabel() == "rows after 2020-07-18"


@pytest.mark.parametrize("model", [MODEL, LOCAL_LEVEL], ids=["hmm", "kalman"])
def test_forecast_continues_an_index_of_years(model):
    forecast = model.forecast(pd.Series(Y, pd.Index(np.arange(1800, 2000), name="year")), steps=3)
    assert forecast.to_frame()["year"].tolist() == [2000, 2001, 2002]
    assert lt.plot(forecast).axes[0].lines[-1].get_xdata().tolist() == [2000, 2001, 2002]
    assert np.array_equal(forecast.covariances, model.forecast(Y, steps=3).covariances)
    quarters = pd.period_range("1970", periods=202, freq="Q")
    assert np.array_equal(model.forecast(pd.Series(Y, quarters[:200]), steps=2).times, quarters[200:].to_timestamp())


def test_densities_are_weighted_by_occupancy():
    y = Y[:150]
    ax = lt.plot(MODEL.smooth(y), "densities").axes[0]
    for line, mean, fraction in zip(ax.lines, (0, 5), MODEL.smooth(y).probs.mean(axis=0), strict=False):
        assert line.get_ydata() == pytest.approx(fraction * stats.norm(mean).pdf(line.get_xdata()), abs=1e-4)
    assert sum(bar.get_width() * bar.get_height() for bar in ax.patches) == pytest.approx(1)
    counts = lt.HMM(2, lt.Poisson([2, 9]), MODEL.transitions, MODEL.initial)
    x, probs = lt.plot(counts, "densities").axes[0].lines[1].get_data()
    assert probs == pytest.approx(stats.poisson(9).pmf(x))


def test_symbols_are_labeled_and_drawn_as_bars():
    model = lt.HMM(2, lt.Categorical([[0.7, 0.3], [0.1, 0.9]], symbols="ba"), MODEL.transitions, MODEL.initial)
    ax = lt.plot(model, "densities").axes[0]
    assert [text.get_text() for text in ax.get_xticklabels()] == ["b", "a"]
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([0.7, 0.3, 0.1, 0.9])
    assert lt.plot(model.forecast("abba", steps=3)).axes[0].get_ylabel() == "P(state)"
    assert lt.plot(model.decode("abba" * 200)).axes[0].get_ylabel() == "share of y"
    gapped = {"y": [*"abba" * 100, *[None] * 200, *"abba" * 100]}
    x, shares = lt.plot(model.decode(gapped)).axes[0].lines[0].get_data()
    assert np.array_equal(np.isnan(shares), (x > 400) & (x < 600))


def test_autocorrelations_never_span_two_sequences():
    single_state = lt.HMM(1, lt.Gaussian([0], [1]), [[1]], [1])
    sequences = [np.full(5, sign) for sign in (1.0, -1.0) * 4]
    heights = [bar.get_height() for bar in lt.plot(single_state.residuals(sequences)).axes[2].containers[0]]
    assert heights == pytest.approx([1] * 4 + [0] * 6)


def test_band_spans_two_standard_deviations_and_omits_diffuse_states():
    filtered = LOCAL_LEVEL.filter(np.append(np.nan, Y))
    ax = lt.plot(filtered).axes[0]
    assert np.isnan(ax.lines[-1].get_ydata()[0])
    upper_bound = (filtered.means[1:, 0] + 2 * np.sqrt(filtered.covariances[1:, 0, 0])).max()
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(upper_bound)


def test_selection_lists_candidates_in_rank_order():
    selection = lt.select([lt.HMM(k, lt.Gaussian()) for k in (1, 2)], Y, starts=1)
    ax = lt.plot(pickle.loads(pickle.dumps(selection))).axes[0]
    assert [text.get_text() for text in ax.get_yticklabels()] == ["2 states", "1 state"]


def test_out_of_core_data_is_truncated_with_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=10, partition=50))
    np.save(tmp_path / "y.npy", Y)
    smoothed = MODEL.smooth(np.load(tmp_path / "y.npy", mmap_mode="r"))
    assert np.array_equal(lt.plot(smoothed).axes[0].lines[-1].get_ydata(), Y)
    monkeypatch.setattr(sources, "MAX_LOADED_CELLS", 300)
    figure = lt.plot(smoothed)
    assert np.array_equal(figure.axes[0].lines[-1].get_data(), [np.arange(100, 200), Y[100:]])
    assert figure.get_supxlabel() == "The last 100 of 200 rows are shown."


@pytest.mark.parametrize("y", [[1.0], [2.0, 2.0, 2.0], [np.nan, np.nan]], ids=["one row", "constant", "missing"])
def test_degenerate_data_renders(y):
    for kind in ("series", "densities", "portrait"):
        lt.plot(MODEL.smooth(y), kind).savefig(buffer := io.BytesIO(), format="raw", dpi=20)
        assert len(set(buffer.getvalue())) > 2


def test_invalid_arguments_raise_and_open_no_figure():
    invalid_calls = {
        "of type ndarray": lambda: lt.plot(Y),
        "draw a model on data": lambda: lt.plot(MODEL, Y),
        "or a list of them": lambda: lt.plot(MODEL, ax=[[1], [1, 2]]),
        "It has: series": lambda: lt.plot(MODEL.decode(Y), "fan"),
        "no column": lambda: lt.plot(MODEL.decode(Y), columns="z"),
        "lt.fit": lambda: lt.plot(lt.HMM(2, lt.Gaussian())),
        "One row of a stream": lambda: lt.plot(MODEL.stream().update(1.0)),
        "ax must be": lambda: lt.plot(MODEL, ax="left"),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(lt.ModelError, match=message):
            call()
    assert not pyplot.get_fignums()


# Machado, Oliveira and Fernandes's matrices for protanopia, deuteranopia and tritanopia, on linear RGB.
VISION_MATRICES = [
    np.eye(3),
    [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.01182, 0.04294, 0.968881]],
    [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.3039]],
]
TO_CONES = [[0.412221, 0.536333, 0.051446], [0.211903, 0.6807, 0.107397], [0.088302, 0.281719, 0.629979]]
TO_OKLAB = [[0.210454, 0.793618, -0.004072], [1.977998, -2.428592, 0.450594], [0.025904, 0.782772, -0.808676]]


def test_twelve_colors_are_as_distinct_as_okabe_ito_under_dichromacy():
    rgb = style.get_state_colors(12)[:, :3]
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    oklab = np.cbrt(np.clip(linear @ np.array(VISION_MATRICES).mT, 0, 1) @ np.transpose(TO_CONES)) @ np.transpose(
        TO_OKLAB
    )
    distances = np.linalg.norm(oklab[:, :, None] - oklab[:, None], axis=-1).min(axis=0) + np.eye(12)
    assert distances.min() == distances[:6, :6].min() > 0.07
    assert np.array_equal(style.get_state_colors(40)[:12], style.get_state_colors(12))
    assert np.array_equal(style.get_state_colors(40)[:20], style.get_state_colors(20))
