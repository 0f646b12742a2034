"""Hidden Markov models as scikit-learn estimators. They need the `sklearn` extra."""

from collections.abc import Iterable, Mapping, Sized
from typing import Literal, Self, override

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from scipy.special import log_softmax

from latentia.core.arrays import Array, DataSource, Floats, Ints, Seed
from latentia.core.errors import DataError, LatentiaError, ModelError
from latentia.core.extras import require_extra
from latentia.core.validation import to_finite_array
from latentia.emissions.base import Emission
from latentia.emissions.categorical import Categorical
from latentia.emissions.gaussian import Gaussian
from latentia.emissions.wrapper import Wrapper
from latentia.estimation.fit import FitOptions, fit
from latentia.estimation.result import Fit
from latentia.information import log_loss
from latentia.io.data import Data
from latentia.models.hmm import HMM
from latentia.numerics.special import safe_log
from latentia.parameters.constraints import SIMPLEX
from latentia.transitions.base import Transitions
from latentia.transitions.initial import Initial

with require_extra("sklearn", "latentia.sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
    from sklearn.utils import Tags, get_tags
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

__all__ = ["EXPECTED_FAILED_CHECKS", "HMMClassifier", "HMMEstimator"]

# The `expected_failed_checks` argument of `check_estimator` for `HMMEstimator`.
EXPECTED_FAILED_CHECKS = {
    "check_methods_sample_order_invariance": "Rows are consecutive time steps, so their order changes the result.",
    "check_methods_subset_invariance": "A row's state depends on the neighboring rows, which a subset omits.",
}


class _BaseHMMEstimator(BaseEstimator):
    """The hyperparameters of `lt.HMM` and `lt.fit`, which both estimators take."""

    def __init__(
        self,
        n_states: int = 2,
        emission: Emission | None = None,
        transitions: Transitions | ArrayLike | None = None,
        initial: Initial | ArrayLike | Literal["stationary"] | None = None,
        *,
        by: str | int | None = None,
        starts: int | Literal["auto"] = FitOptions.starts,
        max_iter: int = FitOptions.max_iter,
        tol: float = FitOptions.tol,
        seed: Seed = FitOptions.seed,
    ) -> None:
        self.n_states, self.emission, self.transitions, self.initial = n_states, emission, transitions, initial
        self.by, self.starts, self.max_iter, self.tol, self.seed = by, starts, max_iter, tol, seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = self.by is not None or isinstance(self.emission, Categorical | Wrapper)
        return tags

    def _create_model(self) -> HMM:
        emission = Gaussian() if self.emission is None else self.emission
        return HMM(self.n_states, emission, self.transitions, self.initial)

    def _fit_model(self, model: HMM, data: DataSource) -> Fit[HMM]:
        return fit(
            model, data, starts=self.starts, max_iter=self.max_iter, tol=self.tol, seed=self.seed, progress=False
        )


class HMMEstimator(TransformerMixin, _BaseHMMEstimator):
    """A hidden Markov model for `Pipeline`, `clone` and `GridSearchCV`. The rows of `X` are consecutive time steps.

    Parameters
    ----------
    n_states : int, default 2
        Number of hidden states.
    emission : Emission, optional
        Distribution of a row given its state. Defaults to `lt.Gaussian()`.
    transitions : Transitions or array_like, optional
        Transition model or starting matrix, as in `lt.HMM`.
    initial : Initial, array_like or "stationary", optional
        Distribution of the first state, as in `lt.HMM`.
    by : str or int, optional
        Column of `X` that identifies each row's sequence.
    starts, max_iter, tol, seed
        Options of `lt.fit`.

    Attributes
    ----------
    model_ : HMM
        The fitted model.
    fit_ : Fit
        The result of `lt.fit`.
    n_iter_ : int
        Its number of updates.

    Examples
    --------
    >>> from latentia.sklearn import HMMEstimator
    >>> X = np.random.default_rng(0).normal(np.repeat([0, 9], 50))[:, None]
    >>> HMMEstimator(2, starts=1).fit(X).predict(X)[48:52]
    array([0, 0, 1, 1])
    """

    def fit(self, X: Sized, y: Sized | None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array_like, dataframe or Data
            Observations, with one row per time step.
        y : array_like, optional
            Targets for a pipeline's later steps. Only the length is checked.

        Returns
        -------
        HMMEstimator
            This estimator.
        """
        self.fit_ = self._fit_model(self._create_model(), self._validate_rows(X, y, is_training=True))
        self.model_, self.n_iter_ = self.fit_.model, self.fit_.n_iter
        return self

    def predict(self, X: Sized) -> Ints:
        """Decode the most probable state sequence, given all rows.

        Parameters
        ----------
        X : array_like, dataframe or Data
            Observations, with one row per time step.

        Returns
        -------
        ndarray of shape (rows,)
            State indices.
        """
        return self._get_model().decode(self._validate_rows(X)).states

    def predict_proba(self, X: Sized) -> Floats:
        """Compute each row's state probabilities, given all rows.

        Parameters
        ----------
        X : array_like, dataframe or Data
            Observations, with one row per time step.

        Returns
        -------
        ndarray of shape (rows, n_states)
            Smoothed probabilities.
        """
        return self._get_model().smooth(self._validate_rows(X)).probs

    def transform(self, X: Sized) -> Floats:
        """Compute each row's state probabilities, given the rows up to it, so that no feature depends on later rows.

        Parameters
        ----------
        X : array_like, dataframe or Data
            Observations, with one row per time step.

        Returns
        -------
        ndarray of shape (rows, n_states)
            Filtered probabilities.
        """
        return self._get_model().filter(self._validate_rows(X)).probs

    def score(self, X: Sized, y: Sized | None = None) -> float:
        """Compute the log-likelihood per scored row, which is comparable between folds and autoregressive orders.

        Parameters
        ----------
        X : array_like, dataframe or Data
            Observations, with one row per time step.
        y : array_like, optional
            Targets for a pipeline's later steps. Only the length is checked.

        Returns
        -------
        float
            The negative of `lt.log_loss`.
        """
        return -log_loss(self._get_model(), self._validate_rows(X, y))

    def score_samples(self, X: Sized) -> Floats:
        """Compute each row's log density, given the rows before it.

        Parameters
        ----------
        X : array_like, dataframe or Data
            Observations, with one row per time step.

        Returns
        -------
        ndarray of shape (rows,)
            Log densities, in nats.
        """
        return self._get_model().filter(self._validate_rows(X)).log_densities

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the names of the columns of `transform`.

        Parameters
        ----------
        input_features : array_like of str, optional
            Ignored.

        Returns
        -------
        ndarray of str
            `prob_` followed by each state's name.
        """
        return np.array([f"prob_{name}" for name in self._get_model().names], object)

    def _get_model(self) -> HMM:
        check_is_fitted(self, "model_")
        return self.model_

    def _validate_rows(self, X: Sized, y: Sized | None = None, is_training: bool = False) -> Sized:
        # The model selects a table's columns by name. A sparse DOK array is a mapping too.
        if (isinstance(X, Data | Mapping) or hasattr(X, "columns")) and not issparse(X):
            if is_training and hasattr(X, "shape"):
                validate_data(self, X, skip_check_array=True)
        else:
            X = validate_data(
                self,
                X,
                reset=is_training,
                dtype=None if get_tags(self).input_tags.string else "numeric",
                ensure_all_finite="allow-nan",
                ensure_min_samples=2 if is_training else 1,
            )
        # hmmlearn's second argument is the sequence lengths. Ignoring it would silently concatenate the sequences.
        if y is not None and (value_count := len(np.asarray(y))) != len(X):
            raise DataError(
                f"y has {value_count} values, but X has {len(X)} rows. "
                "If y holds sequence lengths, pass lt.Data(X, lengths=...) as X and omit y."
            )
        return X if self.by is None else Data(X, by=self.by)


class HMMClassifier(ClassifierMixin, _BaseHMMEstimator):
    """Classifies whole sequences by Bayes' rule, with one hidden Markov model per class.

    `X` has one sequence per sample: a list of arrays, dataframes or strings of any lengths, or an array of shape
    (sequences, rows) or (sequences, rows, columns).

    Parameters
    ----------
    n_states, emission, transitions, initial
        The model of each class, as in `HMMEstimator`.
    class_prior : array_like of shape (classes,), optional
        Prior probability of each class, in the order of `classes_`. Defaults to the frequencies in `y`.
    starts, max_iter, tol, seed
        Options of `lt.fit`.

    Attributes
    ----------
    classes_, class_prior_ : ndarray of shape (classes,)
        The sorted labels, and their prior probabilities.
    models_, fits_ : list of HMM, list of Fit
        The fitted model of each class, and its result of `lt.fit`.
    n_iter_ : ndarray of shape (classes,)
        The number of updates of each fit.

    Examples
    --------
    >>> from latentia.sklearn import HMMClassifier
    >>> X, y = ["AAAABBBB", "BBBBBAAA", "ABABABAB", "BABABA"], ["runs", "runs", "alternating", "alternating"]
    >>> HMMClassifier(2, lt.Categorical()).fit(X, y).predict(["BBBAAAA", "ABAB"]).tolist()
    ['runs', 'alternating']
    """

    def __init__(
        self,
        n_states: int = 2,
        emission: Emission | None = None,
        transitions: Transitions | ArrayLike | None = None,
        initial: Initial | ArrayLike | Literal["stationary"] | None = None,
        *,
        class_prior: ArrayLike | None = None,
        starts: int | Literal["auto"] = FitOptions.starts,
        max_iter: int = FitOptions.max_iter,
        tol: float = FitOptions.tol,
        seed: Seed = FitOptions.seed,
    ) -> None:
        super().__init__(n_states, emission, transitions, initial, starts=starts, max_iter=max_iter, tol=tol, seed=seed)
        self.class_prior = class_prior

    def fit(self, X: Iterable[DataSource], y: ArrayLike) -> Self:
        """Fit a model to the sequences of each class.

        Parameters
        ----------
        X : list of sequences, or array
            One sequence per sample.
        y : array_like of shape (sequences,)
            The class of each sequence.

        Returns
        -------
        HMMClassifier
            This estimator.
        """
        sequences, labels = _list_sequences(X), column_or_1d(y, warn=True)
        if len(labels) != len(sequences):
            raise DataError(f"y has {len(labels)} labels, but X has {len(sequences)} sequences. Give one label each.")
        check_classification_targets(labels)
        classes, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
        prior = counts / counts.sum() if self.class_prior is None else to_finite_array("class_prior", self.class_prior)
        if prior.shape != counts.shape:
            raise ModelError(t"{'class_prior':parameter} has shape {prior.shape}, but y has {len(classes)} classes.")
        prior, model, fits = SIMPLEX.validate_value("class_prior", prior), self._create_model(), []
        pooled_emission = model.emission.initialize_from_data(model.prepare_data(sequences), model.n_states)
        model = model.replace_unchecked(emission=_copy_symbols(model.emission, pooled_emission))
        for index, label in enumerate(classes.tolist()):
            try:
                fits.append(self._fit_model(model, [sequences[i] for i in np.flatnonzero(class_indices == index)]))
            except LatentiaError as error:
                error.add_note(f"While fitting the sequences of class {label!r}.")
                raise
        self.classes_, self.class_prior_, self.fits_ = classes, prior, fits
        self.models_, self.n_iter_ = [result.model for result in fits], np.array([result.n_iter for result in fits])
        return self

    def predict_log_proba(self, X: Iterable[DataSource]) -> Floats:
        """Compute the log posterior probability of each class.

        Parameters
        ----------
        X : list of sequences, or array
            One sequence per sample.

        Returns
        -------
        ndarray of shape (sequences, classes)
        """
        check_is_fitted(self, "models_")
        sequences = _list_sequences(X)
        log_likelihoods = np.column_stack([model.score_sequences(sequences) for model in self.models_])
        log_joints = log_likelihoods + safe_log(self.class_prior_)
        if (impossible_mask := log_joints.max(axis=1) == -np.inf).any():
            raise DataError(f"Sequence {impossible_mask.argmax()} of X has probability zero in every class.")
        return np.asarray(log_softmax(log_joints, axis=1))

    def predict_proba(self, X: Iterable[DataSource]) -> Floats:
        """Compute the posterior probability of each class.

        Parameters
        ----------
        X : list of sequences, or array
            One sequence per sample.

        Returns
        -------
        ndarray of shape (sequences, classes)
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Iterable[DataSource]) -> Array:
        """Predict the most probable class of each sequence.

        Parameters
        ----------
        X : list of sequences, or array
            One sequence per sample.

        Returns
        -------
        ndarray of shape (sequences,)
            Entries of `classes_`.
        """
        class_indices = self.predict_log_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])

    @override
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True  # Samples have no fixed features.
        return tags


def _list_sequences(X: Iterable[DataSource]) -> list[DataSource]:
    """Return the samples as a list that `lt.Data` reads as one sequence per item."""
    is_table = isinstance(X, Data | Mapping | str) or hasattr(X, "columns") or issparse(X)
    items = [] if is_table or not isinstance(X, Iterable) else list(X)
    if not items or not all(isinstance(item, Sized) and len(item) for item in items):
        raise DataError(
            f"X must be a non-empty list or array of non-empty sequences; got {type(X).__name__}. "
            "Split a table first, as in [rows.drop('id', axis=1) for _, rows in table.groupby('id')]."
        )
    # A list of lists or of strings alone could also mean the rows of a single sequence.
    return [np.array(list(item)) if isinstance(item, str | list | tuple) else item for item in items]


def _copy_symbols(emission: Emission, source: Emission) -> Emission:
    """Give each `Categorical` the symbols of its counterpart in `source`, so that every class can score them all."""
    if isinstance(emission, Wrapper) and isinstance(source, Wrapper):
        inner_sources = iter(source.get_wrapped_emissions().values())
        return emission.map_emissions(lambda inner: _copy_symbols(inner, next(inner_sources)))
    return emission.replace_unchecked(symbols=source.symbols) if isinstance(source, Categorical) else emission
