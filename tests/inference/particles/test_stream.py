import json

import numpy as np
import pytest

import latentia as lt

FUNCTIONS = {
    "initial": lambda rng: rng.normal(size=2),
    "dynamics": lambda x, t, rng: (0.9 * x[0] + np.cos(t) + rng.normal(), x[0] + rng.standard_t(5)),
    "log_density": lambda y, x: -((y[0] - x[1]) ** 2) if abs(y[0] - x[1]) < 4 else -np.inf,
    "observation": lambda x, rng: rng.normal(x[1], 0.5**0.5),
}
MODEL = lt.StateSpace(**FUNCTIONS)
Y = MODEL.sample(20, seed=1).observations[:, 0]


@pytest.mark.filterwarnings("ignore:The particle filter.s effective sample size")
def test_a_stream_equals_the_filter_across_chunks_failures_and_a_save(tmp_path):
    method, y = lt.Particles(300, seed=4), np.where(np.arange(20) == 6, np.nan, Y)
    expected, stream = MODEL.filter(y, method=method), MODEL.stream(method=method)
    means = [stream.update(y[0]).means, *stream.update(y[1:6]).means, stream.update(None).means]
    with pytest.raises(lt.DataError, match="weights are zero at row 8"):
        stream.update([0, 1e6])
    stream.save(tmp_path / "stream.json")
    stream = lt.load(tmp_path / "stream.json", functions=FUNCTIONS)
    np.testing.assert_array_equal(stream.covariances, expected.covariances[6])
    means += [(last := stream.update(value)).means for value in y[7:]]
    np.testing.assert_array_equal(means, expected.means)
    np.testing.assert_array_equal(last.quantile(0.8), expected.quantile(0.8)[-1])
    np.testing.assert_array_equal(stream.forecast(3).means, MODEL.forecast(y, 3, method=method).means)
    assert (stream.n_rows, stream.log_likelihood) == (20, pytest.approx(expected.log_likelihood, rel=1e-14))


@pytest.mark.filterwarnings("ignore:The particle filter.s effective sample size")
def test_a_stream_without_a_seed_resumes_exactly_and_a_corrupted_one_is_rejected(tmp_path):
    stream, path = lt.LinearGaussian(1, 1, 1, 1, 0, 1).stream(method=lt.Particles(50)), tmp_path / "stream.json"
    stream.update(Y[:5])
    stream.save(path)
    np.testing.assert_array_equal(lt.load(path).update(Y[5:]).means, stream.update(Y[5:]).means)
    document = json.loads(path.read_text())
    document["content"]["state"][1].pop()
    path.write_text(json.dumps(document))
    with pytest.raises(lt.ModelError, match="50 weighted particles"):
        lt.load(path)


@pytest.mark.parametrize("method", [lt.EKF(), lt.UKF(), lt.Particles(20, seed=0)], ids=type)
def test_a_stream_rereads_a_value_that_changes_between_rows(method):
    drift = 1.0
    stream = lt.NonlinearGaussian(lambda x: x + drift, lambda x: x, 0, 1, 0, 0).stream(method=method)
    for _ in range(3):
        stream.update(0.0)
    drift = 10.0
    assert stream.update(0.0).means == pytest.approx([12])
