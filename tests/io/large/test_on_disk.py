"""Data that is read in partitions must give what the same data gives in memory."""

import gc
import pickle
import sys
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from large_cases import (
    CASES,
    assert_same_fit,
    assert_same_kalman,
    assert_same_rows,
    create_fleet_table,
    create_gaussian_hmm,
)
from support import run_plain_em

import latentia as lt
from latentia.inference.hmm import tiles
from latentia.inference.hmm.engine_factory import create_engine
from latentia.io import large
from latentia.io.data import resolve_dataset
from latentia.io.large import memory_maps
from latentia.io.large.dataset import PartitionedDataset, iterate_result_chunks
from latentia.io.large.stores import Store


@pytest.fixture(autouse=True)
def use_small_limits(monkeypatch):
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=50, partition=1200))
    monkeypatch.setattr(
        tiles,
        "TILE_LIMITS",
        tiles.TileLimits(
            target_cell_count=1, min_row_count=128, halo=8, min_parallel_row_count=2, max_group_tile_count=4
        ),
    )


def write_parquet(table, directory, split_rows):
    directory.mkdir(exist_ok=True)
    for i, (start, stop) in enumerate(zip([0, *split_rows], [*split_rows, len(table)], strict=True)):
        table[start:stop].to_parquet(directory / f"part.{5 * i}.parquet", row_group_size=100)
    return directory


def create_memory_map(array, path, mode="r"):
    np.save(path, array)
    return np.load(path, mmap_mode=mode)


@pytest.mark.parametrize("case", CASES)
def test_parquet_equals_memory(case, tmp_path):
    model, table, roles = CASES[case]()
    files = lt.Data(write_parquet(table, tmp_path / "d", [2, 301, 301]), **roles)
    fit = assert_same_fit(model, files, lt.Data(table, **roles))
    assert isinstance(fit.data, PartitionedDataset)
    if case in ("one sequence", "skipped steps", "non-mixing chain"):
        assert_same_rows(fit.model, files, lt.Data(table, **roles))


@pytest.mark.parametrize("lengths", [None, [1000] * 30], ids=["one sequence", "many sequences"])
@pytest.mark.parametrize("operation", ["log_likelihood", "filter", "smooth", "decode", "score_sequences", "forecast"])
def test_inference_never_loads_all_rows_at_once(operation, lengths, tmp_path, monkeypatch):
    model, window_lengths, get_window = create_gaussian_hmm(), [], Store.get_window
    y = create_memory_map(model.sample(30_000, seed=0).observations, tmp_path / "y.npy")

    def record_window(store, start, stop):
        window_lengths.append(stop - start)
        return get_window(store, start, stop)

    monkeypatch.setattr(Store, "get_window", record_window)
    getattr(model, operation)(lt.Data(y, lengths=lengths), **({"steps": 2} if operation == "forecast" else {}))
    assert max(window_lengths) < len(y)


def test_a_search_without_initial_values_equals_the_one_in_memory(tmp_path):
    table = create_fleet_table()[["x", "y"]]
    actual, expected = (
        lt.fit(lt.HMM(2, lt.Gaussian()), d, starts=2) for d in (create_memory_map(table, tmp_path / "a.npy"), table)
    )
    np.testing.assert_allclose(actual.model.emission.means, expected.model.emission.means, rtol=1e-9)


@pytest.mark.parametrize("kind", ["plain", "lengths", "list", "three axes", "values", "records"])
def test_a_memory_map_equals_memory(kind, tmp_path):
    table = create_fleet_table()
    y = table[["x", "y"]].to_numpy()
    sources = []
    for wrap in (lambda a: create_memory_map(a, tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"), lambda a: a):
        sources.append(
            {
                "plain": lambda wrap: wrap(y),
                "lengths": lambda wrap: lt.Data(wrap(y), lengths=[250, 1, 600, len(y) - 851]),
                "list": lambda wrap: [wrap(y[:600]), wrap(y[600:])],
                "three axes": lambda wrap: wrap(y.reshape(4, -1, 2)),
                "values": lambda wrap: lt.Data(wrap(y), by=table.unit.tolist(), time=wrap(table.t.to_numpy()), step=1),
                "records": lambda wrap: lt.Data(
                    wrap(table[["t", "x", "y"]].to_records(index=False)), columns=["x", "y"]
                ),
            }[kind](wrap)
        )
    assert isinstance(assert_same_fit(create_gaussian_hmm(), *sources).data, PartitionedDataset)
    assert_same_rows(create_gaussian_hmm(), *sources)


@pytest.mark.parametrize("seed", range(3))
def test_windows_and_samples_match_the_dataset_in_memory(seed, tmp_path, monkeypatch):
    rng, table = np.random.default_rng(seed), create_fleet_table(seed)
    roles = {"columns": ["x", "symbol"], "by": "unit", "time": "t", "step": 1 if seed % 2 else None}
    files = write_parquet(table, tmp_path / "d", np.sort(rng.integers(0, len(table), 4)).tolist())
    requirements = create_gaussian_hmm().requirements
    actual, expected = (
        resolve_dataset(lt.Data(files, **roles), requirements),
        resolve_dataset(lt.Data(table, **roles), requirements),
    )
    copy = pickle.loads(pickle.dumps(actual))
    monkeypatch.setattr(actual.store, "_load", cache(actual.store._load))
    start, stop = np.sort(rng.choice(len(expected), 2, replace=False))
    rows = np.flatnonzero(rng.random(len(expected)) < 0.7)
    pairs = [(actual, expected), (copy.get_window(start, stop), expected.get_window(start, stop))]
    for a, b in [
        *pairs,
        (actual.take_rows(rows), expected.take_rows(rows)),
        (actual.subsample(200, 7), expected.subsample(200, 7)),
    ]:
        assert a.levels == b.levels
        for name in ("values", "sequence_offsets", "times", "dt", "input_positions"):
            np.testing.assert_array_equal(getattr(a, name), getattr(b, name), err_msg=name)
        assert [a.get_row_number(t) for t in range(0, len(b), 97)] == [
            b.get_row_number(t) for t in range(0, len(b), 97)
        ]
    np.testing.assert_array_equal(actual.keys["unit"], expected.keys["unit"])
    for key in (-1, (5, 0), np.s_[3:900], np.s_[::-2], np.s_[:, [1]], np.s_[:, 0], np.array([700, 3, -1, 3])):
        np.testing.assert_array_equal(actual.values[key], expected.values[key])


@pytest.mark.parametrize("run", [300, 1200])
def test_sequences_may_interleave_within_a_partition_or_in_data_that_fits(run, tmp_path):
    table = create_fleet_table().assign(unit=lambda t: t.index // run * 2 + t.index % 2, t=lambda t: t.index)
    roles = {"columns": ["x", "y"], "by": "unit", "time": "t"}
    files = write_parquet(table, tmp_path / "d", [300, 600, 900])
    actual, expected = (create_gaussian_hmm().smooth(lt.Data(source, **roles)) for source in (files, table))
    np.testing.assert_allclose(actual.probs, expected.probs, rtol=1e-9)
    assert isinstance(actual.data, PartitionedDataset) == (run == 300)


def test_sequences_that_interleave_in_data_too_large_to_load_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=50, partition=1200, regrouped=50))
    y = create_memory_map(np.zeros((1200, 2)), tmp_path / "y.npy")
    with pytest.raises(lt.DataError, match='"by" = 0 are in rows 0 to 599 and again in rows 600 to 1,199'):
        create_gaussian_hmm().log_likelihood(lt.Data(y, by=np.arange(1200) % 2))


def test_row_number_seasons_continue_across_partitions(tmp_path):
    y, lengths = np.random.default_rng(0).normal(size=(3000, 2)), [101, 2100, 799]
    sources = (lt.Data(values, lengths=lengths) for values in (create_memory_map(y, tmp_path / "y.npy"), y))
    assert_same_fit(create_gaussian_hmm(lt.Seasonal(period=7, harmonics=1)), *sources)


def test_kalman_inference_on_many_series_equals_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("latentia.inference.kalman.filter_pass.MAX_WINDOW_ROWS", 510)
    _, table, roles = CASES["many sequences"]()
    actual, expected = assert_same_kalman(
        lt.Data(write_parquet(table, tmp_path / "d", [701]), **roles), lt.Data(table, **roles)
    )
    assert isinstance(actual.means, np.memmap)
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), rtol=1e-9)


def test_result_chunks_concatenate_to_the_full_result(tmp_path):
    model, table, roles = CASES["skipped steps"]()
    result = model.smooth(lt.Data(write_parquet(table, tmp_path / "d", [400]), **roles))
    chunks = list(iterate_result_chunks(result))
    assert isinstance(result.probs, np.memmap) and len(chunks) > 2
    actual = pd.concat([chunk.to_frame() for chunk in chunks], ignore_index=True)
    pd.testing.assert_frame_equal(actual, model.smooth(lt.Data(table, **roles)).to_frame(), rtol=1e-9)


def test_other_operations_work_on_partitions_too(tmp_path):
    model, table, roles = CASES["skipped steps"]()
    records = table.assign(unit=table.unit.factorize()[0])[["unit", "when", "x", "y"]].to_records(index=False)
    sources = lt.Data(create_memory_map(records, tmp_path / "a.npy"), **roles), lt.Data(records, **roles)
    for operation in (
        lambda data: model.forecast(data, steps=2).means,
        lambda data: model.predictive(data).means,
        model.residuals,
        partial(model.sample_states, n=2, seed=1),
    ):
        np.testing.assert_allclose(*map(operation, sources), rtol=1e-9)


def test_small_parquet_is_loaded_so_its_sequences_may_interleave(tmp_path, monkeypatch):
    monkeypatch.setattr(large, "LIMITS", large.Limits())
    table = create_fleet_table()[["unit", "x", "y"]].sample(
        frac=1, random_state=0
    )  # Pandas saves this index as a column.
    data = lt.Data(str(write_parquet(table, tmp_path / "d [1]", [10, 20, 30])), by="unit")
    assert not resolve_dataset(data, create_gaussian_hmm().requirements).store
    assert create_gaussian_hmm().log_likelihood(data) == create_gaussian_hmm().log_likelihood(lt.Data(table, by="unit"))


def test_hive_partition_directories_add_a_column(tmp_path):
    table, directory = create_fleet_table()[["unit", "x", "y"]], tmp_path / "run=3" / "d"
    table.to_parquet(directory, partition_cols=["unit"])
    (directory / "_SUCCESS").touch()
    actual, expected = (
        create_gaussian_hmm().log_likelihood(lt.Data(source, by="unit")) for source in (directory, table)
    )
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("damage", ["cut short", "footer", "pages"])
@pytest.mark.parametrize("loaded", [50, 1 << 24])
def test_a_corrupt_file_among_many_is_named(damage, loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=loaded, partition=500))
    directory = write_parquet(create_fleet_table()[["x", "y"]], tmp_path / "d", list(range(100, 1200, 100)))
    content = (damaged_path := directory / "part.35.parquet").read_bytes()
    offsets = {
        "cut short": len(content),
        "footer": len(content) - 8 - int.from_bytes(content[-8:-4], "little"),
        "pages": 4,
    }
    damaged_path.write_bytes(
        content[:-50]
        if damage == "cut short"
        else content[: offsets[damage]] + b"\xff" * 40 + content[offsets[damage] + 40 :]
    )
    with pytest.raises(lt.DataError, match=r"Cannot read \S*part\.35\.parquet"):
        create_gaussian_hmm().log_likelihood(lt.Data(directory))


@pytest.mark.parametrize(
    ("corrupt", "roles", "message"),
    [
        (
            lambda t: t.assign(t=t.index - 500 * (t.index >= 500)),
            {"time": "t"},
            r"out of order.*499.*part\.0.*to 0.*part\.5",
        ),
        (lambda t: t.assign(t=t.index % 777), {"time": "t"}, r"backwards at row 777\b.*part\.5"),
        (lambda t: t.assign(t=t.index + (t.index >= 500) / 2), {"time": "t", "step": 1}, "Row 500 comes 1.5 steps"),
        (lambda t: t.assign(x=t.x.mask(t.index == 777, np.inf)), {}, r'"x" has inf at row 777\b'),
        (lambda t: t.assign(x=np.where(t.index == 777, "high", "1")), {}, r'"x" has "high" at row 777\b'),
        (lambda t: t, {"by": "nothing"}, 'no column "nothing"'),
    ],
)
def test_errors_give_the_row_number_in_the_full_table(corrupt, roles, message, tmp_path):
    directory = write_parquet(corrupt(create_fleet_table()), tmp_path / "d", [500])
    with pytest.raises(lt.DataError, match=message):
        create_gaussian_hmm().log_likelihood(lt.Data(directory, columns=["x", "y"], **roles))


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda t: t.drop(columns="x"), r'part\.5\.parquet has no column "x"'), (lambda t: t.assign(x="a"), "text")],
)
def test_files_that_disagree_are_rejected(change, message, tmp_path):
    table = create_fleet_table()[["x", "y"]]
    directory = write_parquet(table, tmp_path / "d", [500])
    change(table).to_parquet(directory / "part.5.parquet")
    with pytest.raises(lt.DataError, match=message):
        create_gaussian_hmm().log_likelihood(lt.Data(directory))


def test_a_file_that_changes_while_in_use_is_rejected(tmp_path):
    table = create_fleet_table()[["x", "y"]]
    data = lt.Data(write_parquet(table, tmp_path / "d", [500]))
    table[:100].to_parquet(tmp_path / "d" / "part.5.parquet")
    with pytest.raises(lt.DataError, match=r"part\.5\.parquet changed"):
        create_gaussian_hmm().log_likelihood(data)


def test_changes_to_a_copy_on_write_map_survive(tmp_path):
    y = create_memory_map(np.zeros((5000, 2)), tmp_path / "y.npy", "c")
    y[:] = changed = np.random.default_rng(0).normal(size=y.shape)
    assert create_gaussian_hmm().log_likelihood(y) == pytest.approx(
        create_gaussian_hmm().log_likelihood(changed), rel=1e-12
    )
    np.testing.assert_array_equal(y, changed)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads resident sizes from /proc.")
def test_a_memory_map_does_not_stay_resident(tmp_path, monkeypatch):
    import psutil

    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=50, partition=1 << 16))
    monkeypatch.setattr(tiles, "TILE_LIMITS", tiles.TileLimits())
    y = create_memory_map(np.random.default_rng(0).normal(size=(1 << 19, 2)), tmp_path / "y.npy")

    def get_resident_bytes():
        return sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(tmp_path / "y.npy"))

    create_gaussian_hmm().decode(y)
    assert get_resident_bytes() < y.nbytes / 8
    assert (
        np.isfinite(y).all()
        and get_resident_bytes() > y.nbytes / 2
        and memory_maps.find_memory_map(y[5:, 0]) is not None
    )


def test_statistics_do_not_accumulate():
    class CountedStatistics:
        alive = peak = 0

        def __init__(self):
            CountedStatistics.alive += 1
            CountedStatistics.peak = max(CountedStatistics.peak, CountedStatistics.alive)

        def __del__(self):
            CountedStatistics.alive -= 1

        def __add__(self, other):
            return CountedStatistics()

    lt.set_threads(1)  # The pool releases a call's results shortly after the call.
    model = create_gaussian_hmm()
    tiling = create_engine(model, model.prepare_data(np.zeros((100_000, 2)))).tiles
    tiling.sum_over_tiles(lambda tile: CountedStatistics())
    assert len(tiling.spans) > 600 and CountedStatistics.peak < 25


@pytest.mark.parametrize("self_transition", [0.9, 1 - 1e-12, 1])
def test_groups_of_tiles_match_one_tile_however_slowly_the_chain_mixes(self_transition, monkeypatch):
    model = lt.HMM(
        2,
        lt.Gaussian([0, 0.05], [1, 1]),
        [[self_transition, 1 - self_transition], [1 - self_transition, self_transition]],
        [0.3, 0.7],
    )
    y = np.random.default_rng(1).normal(size=3000)
    actual = run_plain_em(model, y, 1).history, model.smooth(y).probs, model.decode(y).states
    monkeypatch.setattr(tiles, "TILE_LIMITS", tiles.TileLimits(halo=10**6, min_parallel_row_count=10**6))
    for a, b in zip(
        actual, (run_plain_em(model, y, 1).history, model.smooth(y).probs, model.decode(y).states), strict=True
    ):
        np.testing.assert_allclose(a, b, rtol=1e-9)


def test_a_huge_row_group_is_read_from_a_copy_that_is_deleted_with_the_dataset(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(6000, 3)), columns=["x", "y", "unused"])
    (tmp_path / "unit=a").mkdir()
    table.to_parquet(tmp_path / "unit=a" / "0.parquet")
    data = resolve_dataset(lt.Data(tmp_path, columns=["x", "y"], by="unit"), create_gaussian_hmm().requirements)
    copy = data.store._load.args[0][0].read.args[0].files[0].copy.path
    pickled = pickle.dumps(data)
    np.testing.assert_array_equal(data.values, table[["x", "y"]])
    del data
    gc.collect()
    assert not copy.exists()
    np.testing.assert_array_equal(pickle.loads(pickled).values, table[["x", "y"]])


def test_a_column_of_row_numbers_does_not_reorder_a_file(tmp_path):
    table = create_fleet_table()[["x", "y"]].assign(file_row_number=np.arange(1200)[::-1])
    data = resolve_dataset(
        lt.Data(write_parquet(table, tmp_path / "d", []), columns=["x", "y"]), create_gaussian_hmm().requirements
    )
    np.testing.assert_array_equal(data.values, table[["x", "y"]])


def test_partition_errors_have_the_row_field_of_the_full_table(tmp_path):
    times = np.arange(1200) % 777
    data = lt.Data(create_memory_map(np.zeros((1200, 2)), tmp_path / "y.npy"), time=times)
    with pytest.raises(lt.DataError, match="See rows 600 to 1,199") as error:
        create_gaussian_hmm().log_likelihood(data)
    assert (error.value.row, error.value.column, error.value.option.name) == (777, "time", "by")
