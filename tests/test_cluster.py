"""Dask, on one real cluster of worker processes."""

import contextlib
import os
import socket
import sys
import time

import numpy as np
import pandas as pd
import pytest
from large_cases import (
    CASES,
    assert_same_fit,
    assert_same_kalman,
    assert_same_rows,
    create_autoregressive_hmm,
    create_fleet_table,
    create_gaussian_hmm,
)
from support import run_plain_em

import latentia as lt
from latentia import cluster
from latentia.core import threads
from latentia.estimation.factory import create_objective
from latentia.inference.hmm import tiles
from latentia.inference.hmm.engine import TileEngine
from latentia.io import large
from latentia.io.large.dataset import iterate_result_chunks

distributed = pytest.importorskip("distributed")
da, dd = pytest.importorskip("dask.array"), pytest.importorskip("dask.dataframe")


@pytest.fixture(scope="module")
def address():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as local:
        yield local.scheduler_address


@pytest.fixture
def client(address):
    with distributed.Client(address) as client:
        yield client


@pytest.fixture(autouse=True)
def use_small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_LIMITS", tiles.TileLimits(target_cell_count=1, min_row_count=128, halo=8))


def create_dask_frame(table, split_rows=(2, 701, 701)):
    return dd.from_map(
        table.__getitem__, list(map(slice, (0, *split_rows), (*split_rows, len(table)), strict=True)), meta=table[:0]
    )


@pytest.mark.parametrize("case", CASES)
def test_a_dataframe_equals_memory(case, client):
    model, table, roles = CASES[case]()
    data = lt.Data(create_dask_frame(table), **roles)
    fit = assert_same_fit(model, data, lt.Data(table, **roles))
    assert fit.data.store.is_remote
    if case in ("skipped steps", "non-mixing chain"):
        assert_same_rows(fit.model, data, lt.Data(table, **roles))


@pytest.mark.parametrize("kind", ["plain", "lengths", "list", "three axes", "values"])
def test_an_array_equals_memory(kind, client):
    table = create_fleet_table()
    y, ids = table[["x", "y"]].to_numpy(), table.unit.factorize()[0]
    create_source = {
        "plain": lambda wrap: wrap(y),
        "lengths": lambda wrap: lt.Data(wrap(y), lengths=[500, 1, 699]),
        "list": lambda wrap: [wrap(y[:600]), wrap(y[600:])],
        "three axes": lambda wrap: wrap(y.reshape(4, -1, 2)),
        "values": lambda wrap: lt.Data(wrap(y), by=wrap(ids), time=table.t.to_numpy()),
    }[kind]
    actual = create_autoregressive_hmm().smooth(
        create_source(lambda a: da.from_array(a, (500, 1, 1)[: a.ndim] if a.ndim < 3 else 3))
    )
    assert isinstance(actual.probs, da.Array)
    np.testing.assert_allclose(
        actual.probs.compute(), create_autoregressive_hmm().smooth(create_source(np.asarray)).probs, rtol=1e-9
    )


def test_kalman_inference_on_many_series_equals_memory(client, monkeypatch):
    monkeypatch.setattr("latentia.inference.kalman.filter_pass.MAX_WINDOW_ROWS", 510)
    table = create_fleet_table().set_index("when")[["unit", "x", "y"]]
    actual, expected = assert_same_kalman(lt.Data(create_dask_frame(table), by="unit"), lt.Data(table, by="unit"))
    assert isinstance(actual.means, da.Array)
    pd.testing.assert_frame_equal(actual.to_frame().compute(), expected.to_frame(), rtol=1e-9)


def test_candidates_share_one_copy_of_the_data_and_rank_as_in_memory(client):
    y, models = (
        create_fleet_table()[["x", "y"]].to_numpy(),
        [create_gaussian_hmm(), create_gaussian_hmm([[0.5, 0.5], [0.5, 0.5]])],
    )
    expected, actual = (lt.select(models, d, tol=0, max_iter=1) for d in (y, da.from_array(y, 700)))
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-11)
    assert actual.fits[0].data.store is actual.fits[1].data.store


def test_tables_of_results_keep_the_partitions_and_the_index(client):
    model, table = create_gaussian_hmm(states=["low", "high"]), create_fleet_table().set_index("when")[["x", "y"]]
    frame = dd.from_pandas(table, npartitions=3)
    actual = model.decode(lt.Data(frame, step="1h")).to_frame()
    assert actual.divisions == frame.divisions
    pd.testing.assert_frame_equal(
        actual.compute(), model.decode(lt.Data(table, step="1h")).to_frame(), check_dtype=False
    )
    actual = model.filter(da.from_array(table.to_numpy(), 500)).to_frame()
    pd.testing.assert_frame_equal(actual.compute(), model.filter(table.to_numpy()).to_frame(), rtol=1e-9)


def test_partitions_are_computed_once_and_only_statistics_return(client, tmp_path, monkeypatch):
    def load(i):
        (tmp_path / f"{i}-{time.time_ns()}").touch()
        return pd.DataFrame(np.random.default_rng(i).normal(size=(500, 2)), columns=["x", "y"])

    objective = create_objective(
        create_gaussian_hmm(), dd.from_map(load, range(3), meta={"x": float, "y": float}), None
    )
    monkeypatch.setattr(
        type(objective.dataset.store), "map_partitions", None
    )  # The only way that rows reach the client.
    assert objective.run_e_step(create_gaussian_hmm())[0] == objective.run_e_step(create_gaussian_hmm())[0]
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["0", "1", "2"]


def test_a_search_runs_its_starts_on_the_workers_and_equals_the_one_in_memory(client, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_LIMITS", tiles.TileLimits())
    y = np.tile(create_fleet_table()[["x", "y"]].to_numpy(), (30, 1))
    with distributed.get_task_stream(client) as stream:
        expected, actual = (
            lt.fit(lt.HMM(2, lt.Gaussian()), d, starts=2, tol=1e-4) for d in (y, da.from_array(y, 20_000))
        )
    assert any(str(task["key"]).startswith("_call_pickled-") for task in stream.data)
    np.testing.assert_allclose(actual.model.emission.means, expected.model.emission.means, rtol=1e-9)


def test_connecting_sends_calls_and_large_parquet_to_the_workers(address, tmp_path, monkeypatch):
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=50, partition=1000))
    model, table, roles = CASES["skipped steps"]()
    table.to_parquet(tmp_path / "a.parquet", row_group_size=100)
    with cluster.connect(address):
        assert os.getpid() not in threads.distributed_map(lambda _: os.getpid(), range(4))
        result = model.decode(lt.Data(tmp_path / "a.parquet", **roles))
        assert result.data.store.is_remote
        assert threads.distributed_map(lambda data: os.getpid(), [result.data] * 2) == [os.getpid()] * 2
        actual = np.concatenate([chunk.states for chunk in iterate_result_chunks(result)])
    np.testing.assert_array_equal(actual, model.decode(lt.Data(table, **roles)).states)
    assert threads.executor.get() is None


def test_the_command_line_works_through_a_scheduler(address, tmp_path, monkeypatch):
    from latentia.cli import main

    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=50, partition=1500))
    monkeypatch.chdir(tmp_path)
    (table := create_fleet_table()[["x", "y"]]).to_parquet("a.parquet", row_group_size=100)
    create_gaussian_hmm().save("m.json")
    monkeypatch.setattr(sys, "argv", f"latentia smooth m.json a.parquet --out b.parquet --scheduler {address}".split())
    with contextlib.suppress(SystemExit):
        main()
    pd.testing.assert_frame_equal(
        pd.read_parquet("b.parquet"), table.join(create_gaussian_hmm().smooth(table).to_frame())
    )


def test_a_fit_prints_after_its_client_has_closed(address):
    with distributed.Client(address):
        fit = run_plain_em(create_gaussian_hmm(), da.from_array(create_fleet_table()[["x", "y"]].to_numpy(), 700), 1)
    assert f"{fit.log_likelihood:.4f}" in str(fit)


def test_with_no_client_a_collection_is_read_like_a_file():
    model, table, roles = CASES["many sequences"]()
    assert_same_fit(model, lt.Data(create_dask_frame(table, [0, 700]), **roles), lt.Data(table, **roles))


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"time": "t"}, "out of order.*partition 0.*partition 1"),
        ({"by": "unit"}, '"unit" = d are in partition 0 and again in partition 1'),
    ],
)
def test_unordered_partitions_are_rejected(roles, message, client):
    table = pd.concat([create_fleet_table()[600:], create_fleet_table()[:600]])
    with pytest.raises(lt.DataError, match=message):
        create_gaussian_hmm().log_likelihood(lt.Data(create_dask_frame(table, [600]), columns=["x", "y"], **roles))


def test_a_corrupt_file_among_many_is_named(client, tmp_path):
    for i in range(3):
        create_fleet_table()[["x", "y"]].to_parquet(tmp_path / f"{i}.parquet")
    (tmp_path / "1.parquet").write_bytes(b"PAR1 and no more")
    frame = dd.from_map(pd.read_parquet, sorted(tmp_path.iterdir()))
    with pytest.raises(lt.DataError, match="could not compute partition 1"):
        create_gaussian_hmm().log_likelihood(frame)


def test_impossible_data_is_named_by_its_row(client):
    counts = np.where(np.arange(1000) == 777, -3, 1)
    with pytest.raises(lt.DataError, match="-3 at row 777"):
        lt.HMM(1, lt.Poisson([1]), [[1]], [1]).decode(da.from_array(counts, 300))


def test_an_unreachable_scheduler_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"Cannot reach a Dask scheduler at {address}"):
            cluster.connect(address, timeout=0.2).__enter__()


def test_a_missing_extra_is_named(address, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r"pip install \"latentia\[dask\]\""):
        cluster.connect(address).__enter__()


def test_killing_a_worker_in_mid_fit_changes_nothing(client, monkeypatch):
    import psutil

    data = lt.Data(create_dask_frame(create_fleet_table()), columns=["x", "y"])
    expected, run_e_step, steps = run_plain_em(create_autoregressive_hmm(), data, 4), TileEngine.run_e_step, []

    def run_e_step_after_killing_a_worker(engine, parameters):
        steps.append(None)
        if len(steps) == 3:
            futures = engine.tiles.blocks.futures
            holder = client.who_has(futures)[futures[0].key][0]
            psutil.Process(client.run(os.getpid)[holder]).kill()
        return run_e_step(engine, parameters)

    monkeypatch.setattr(TileEngine, "run_e_step", run_e_step_after_killing_a_worker)
    actual = run_plain_em(create_autoregressive_hmm(), data, 4)
    assert len(steps) > 3 and actual.model == expected.model
    np.testing.assert_array_equal(actual.history, expected.history)
