"""Checkpoints of a fit.

The search is deterministic, so it resumes by running again and looking up each EM stage that it has already started.
"""

import copy
import hashlib
import json
import math
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.atomic_write import PathLike, replace_atomically
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.estimation.checkpoint_keys import map_parameters
from latentia.estimation.em import EMRun, Stage, evaluate_model
from latentia.estimation.objective import Objective
from latentia.io.serialization import encode_value

_HEADER = {"format": "latentia checkpoint", "version": 1}
_STAGES_KEY = "legs"
_MIN_WRITE_INTERVAL = 0.5  # Seconds.
_MAX_WRITE_TIME_FRACTION = 0.05
_COVARIANCE_KEYS = ("covariances", "log_covariances", "scale_matrices")
_LOCATION_KEYS = ("means", "log_means", "offsets", "coefficients", "input_coefficients")
_LOCK = threading.RLock()  # The candidates of a selection share one file, and run on threads.


class _StageRecord(TypedDict):
    """The saved state of one stage. These keys are part of the file format."""

    parameters: dict[str, object]
    history: list[float]
    e_steps: int
    max_step_length: float
    converged: bool


class Checkpoint:
    """The state of every EM stage so far, in a JSON file that belongs to one model, dataset and set of options.

    A file from version 0.1.0 is accepted. Its stages have other keys, so they are retained but computed again.

    Parameters
    ----------
    path : path-like
        The file, which is read if it exists.
    model, dataset, options : model, SequenceDataset, mapping
        The arguments that identify the fit. A selection passes a constant as `model`, and uses `create_view`.
    """

    def __init__(self, path: PathLike, model: object, dataset: SequenceDataset, options: Mapping[str, object]) -> None:
        self._path: Path | None = Path(path)
        self._key_prefix = ""
        encoded_model = encode_value(model)
        self._digests = {
            "model": _compute_digest(encoded_model),
            "data": _compute_dataset_digest(dataset),
            "options": _compute_digest(options),
        }
        self._stages = self._read_stages(self._path, encoded_model) if self._path.exists() else {}
        self.write_file()

    def _read_stages(self, path: Path, encoded_model: object) -> dict[str, _StageRecord]:
        try:
            document = json.loads(path.read_bytes())
            stages: dict[str, _StageRecord] = document[_STAGES_KEY]
            is_intact = document.items() >= _HEADER.items() and document["digest"] == _compute_digest(stages)
            mismatches = [name for name, digest in self._digests.items() if document[name] != digest]
        except ValueError, TypeError, KeyError, RecursionError:
            is_intact = False
        if not is_intact:
            raise ModelError(
                t"The {'checkpoint':parameter} file {path} is damaged, or is not a checkpoint. "
                t"Delete it, or use another path."
            )
        if mismatches == ["model"] and document["model"] == _compute_digest(_expand_variances(encoded_model)):
            return stages
        if mismatches:
            raise ModelError(
                t"The {'checkpoint':parameter} file {path} belongs to a fit that differs in its "
                t"{' and '.join(mismatches)}. Delete it, or use another path."
            )
        return stages

    def create_view(self, model: object, dataset: SequenceDataset) -> Self:
        """Create the checkpoint of one of several fits that share this file.

        Parameters
        ----------
        model, dataset : model, SequenceDataset
            The arguments that identify that fit.

        Returns
        -------
        Checkpoint
            A view with keys of its own.
        """
        view = copy.copy(self)
        view._key_prefix = _compute_digest([encode_value(model), _compute_dataset_digest(dataset)])
        return view

    def copy_read_only(self) -> Self:
        """Copy the checkpoint for a worker process.

        Returns
        -------
        Checkpoint
            A copy that never writes the file.
        """
        checkpoint = copy.copy(self)
        with _LOCK:
            checkpoint._path, checkpoint._stages = None, self._stages.copy()
        return checkpoint

    def restore_run[M, S](self, key: str, objective: Objective[M, S], run: EMRun[M, S]) -> EMRun[M, S]:
        """Restore the last recorded state of a stage.

        Parameters
        ----------
        key : str
            The result of `compute_stage_key`.
        objective, run : Objective, EMRun
            The stage's objective, and its run before the stage.

        Returns
        -------
        EMRun
            The restored run, or `run` if the stage has no valid record.
        """
        if (record := self._stages.get(self._key_prefix + key)) is None:
            return run
        model = map_parameters(run.model, "", lambda name, _: np.array(record["parameters"][name], float))
        e_step = evaluate_model(objective, model)
        # The digests cannot detect an edit to a user's function, or state that is outside the registered parameters.
        if not math.isclose(e_step.log_posterior, record["history"][-1], rel_tol=1e-10, abs_tol=1e-10):
            return run
        return EMRun(
            model, record["history"], record["e_steps"], record["max_step_length"], record["converged"], e_step
        )

    def record_run[M, S](self, key: str, run: EMRun[M, S]) -> None:
        """Record the state of a stage, and write the file if the write interval has elapsed.

        Parameters
        ----------
        key, run : str, EMRun
            The result of `compute_stage_key`, and the stage's current state.
        """
        record: _StageRecord = {
            "parameters": _export_parameters(run.model),
            "history": run.history.copy(),
            "e_steps": run.e_step_count,
            "max_step_length": run.max_step_length,
            "converged": run.converged,
        }
        with _LOCK:
            self._stages[self._key_prefix + key] = record
            if time.monotonic() > self._next_write_time:
                self.write_file()

    def write_file(self) -> None:
        """Write the file atomically."""
        start_time = time.monotonic()
        if self._path:
            with _LOCK, replace_atomically(self._path) as temporary_path:
                stages = self._stages
                document = {**_HEADER, **self._digests, _STAGES_KEY: stages, "digest": _compute_digest(stages)}
                temporary_path.write_text(json.dumps(document), encoding="utf-8")
        interval = max(_MIN_WRITE_INTERVAL, (time.monotonic() - start_time) / _MAX_WRITE_TIME_FRACTION)
        self._next_write_time: float = start_time + interval


def compute_stage_key[M, S](objective: Objective[M, S], run: EMRun[M, S], stage: Stage) -> str:
    """Compute the key under which a checkpoint stores a stage.

    Parameters
    ----------
    objective, run, stage : Objective, EMRun, Stage
        The stage's objective, its run before the stage, and its limits.

    Returns
    -------
    str
    """
    return _compute_digest([_export_parameters(run.model), run.history, objective.scored_row_count, stage])


def _export_parameters(model: object) -> dict[str, object]:
    parameters: dict[str, object] = {}

    def export_parameter(key: str, value: Floats) -> Floats:
        parameters[key] = value.tolist()
        return value

    map_parameters(model, "", export_parameter)
    return dict(sorted(parameters.items()))


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _compute_dataset_digest(dataset: SequenceDataset) -> str:
    digest = hashlib.sha256(repr((dataset.columns, dataset.levels, dataset.input_names, dataset.label_levels)).encode())
    for window in dataset.iterate_windows():
        times = window.times if window.label_time_name is None else None
        for array in (window.values, window.sequence_offsets, window.inputs, times, window.labels):
            digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()


def _expand_variances(encoded: Any) -> Any:
    """Convert an encoded model to the form that version 0.1.0 hashed, where even wide covariances are matrices."""
    if isinstance(encoded, list):
        return [_expand_variances(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    fields = {key: _expand_variances(item) for key, item in encoded.items()}
    if fields.get("structure") in ("diagonal", "spherical"):
        for key in _COVARIANCE_KEYS:
            variances = np.array(fields.get(key))
            if variances.ndim == 1:
                column_count = next(len(fields[name][0]) for name in _LOCATION_KEYS if fields.get(name))
                variances = variances[:, None].repeat(column_count, axis=1)
            if variances.ndim == 2:
                fields[key] = [np.diag(row).tolist() for row in variances]
    return fields
