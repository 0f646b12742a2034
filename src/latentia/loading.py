"""`lt.load`, and the classes that saved type names refer to."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from latentia.core.atomic_write import PathLike
from latentia.core.errors import LatentiaError, ModelError
from latentia.io.serialization import FORMAT_VERSION, compute_checksum, decode_value
from latentia.models.base import FitOrigin, Model
lazy from latentia.data.roles import Roles
lazy from latentia.emissions.beta import Beta
lazy from latentia.emissions.binomial import Bernoulli, Binomial
lazy from latentia.emissions.categorical import Categorical
lazy from latentia.emissions.gamma import Gamma
lazy from latentia.emissions.gaussian import Autoregressive, Gaussian
lazy from latentia.emissions.generalized_linear import GeneralizedLinear
lazy from latentia.emissions.higher_order import HigherOrderCategorical
lazy from latentia.emissions.independent import Independent
lazy from latentia.emissions.log_likelihoods import LogLikelihoods
lazy from latentia.emissions.log_normal import LogNormal
lazy from latentia.emissions.max_entropy import MaxEntropy
lazy from latentia.emissions.mixture import Mixture
lazy from latentia.emissions.multinomial import Multinomial
lazy from latentia.emissions.negative_binomial import NegativeBinomial
lazy from latentia.emissions.poisson import Poisson
lazy from latentia.emissions.student_t import StudentT
lazy from latentia.emissions.von_mises import VonMises
lazy from latentia.emissions.zero_inflated import ZeroInflated
lazy from latentia.emissions.zero_regression import ZeroInflatedRegression
lazy from latentia.estimation.posterior.result import Posterior
lazy from latentia.inference.ensemble.localization import GaspariCohn
lazy from latentia.inference.ensemble.method import EnKF, EnsembleStream
lazy from latentia.inference.hmm.sequential.stream import SequentialStream
lazy from latentia.inference.hmm.stream import HMMStream
lazy from latentia.inference.kalman.nonlinear import EKF, UKF
lazy from latentia.inference.kalman.stream import GaussianStream
lazy from latentia.inference.laplace.method import LaplaceStream
lazy from latentia.inference.particles.method import Particles, ParticleStream
lazy from latentia.inference.switching.method import IMM, Kim, SwitchingStream
lazy from latentia.models.cluster_weighted import ClusterWeighted
lazy from latentia.models.continuous.arima import ARIMA
lazy from latentia.models.continuous.factors import DynamicFactor
lazy from latentia.models.continuous.generalized import GeneralizedStructural
lazy from latentia.models.continuous.linear import LinearGaussian
lazy from latentia.models.continuous.matrix_functions import (
    MonomialMatrix,
    RegressionObservation,
    RegressionOffset,
    TurnMatrix,
)
lazy from latentia.models.continuous.nonlinear import NonlinearGaussian
lazy from latentia.models.continuous.predefined import Kinematic
lazy from latentia.models.continuous.state_space import StateSpace
lazy from latentia.models.continuous.structural import Structural
lazy from latentia.models.continuous.switching import SwitchingLinear
lazy from latentia.models.continuous.turns import LinearTurn, NonlinearTurn, RangeBearing
lazy from latentia.models.hmm import HMM
lazy from latentia.models.mixture import MixtureModel
lazy from latentia.numerics.sparse import SparseMatrix
lazy from latentia.parameters.priors import Dirichlet, InverseWishart
lazy from latentia.transitions.initial import Initial
lazy from latentia.transitions.logistic import Logistic
lazy from latentia.transitions.markov import Markov
lazy from latentia.transitions.seasonal import Seasonal
lazy from latentia.transitions.semi_markov import SemiMarkov
lazy from latentia.transitions.sparse import SparseMarkov

# The values are functions so that a class is imported only when a file names it.
_SAVED_CLASSES: dict[str, Callable[[], type]] = {
    "ARIMA": lambda: ARIMA,
    "Autoregressive": lambda: Autoregressive,
    "Bernoulli": lambda: Bernoulli,
    "Beta": lambda: Beta,
    "Binomial": lambda: Binomial,
    "Categorical": lambda: Categorical,
    "ClusterWeighted": lambda: ClusterWeighted,
    "Dirichlet": lambda: Dirichlet,
    "DynamicFactor": lambda: DynamicFactor,
    "EKF": lambda: EKF,
    "EnKF": lambda: EnKF,
    "EnsembleStream": lambda: EnsembleStream,
    "Gamma": lambda: Gamma,
    "GaspariCohn": lambda: GaspariCohn,
    "Gaussian": lambda: Gaussian,
    "GaussianStream": lambda: GaussianStream,
    "GeneralizedLinear": lambda: GeneralizedLinear,
    "GeneralizedStructural": lambda: GeneralizedStructural,
    "HMM": lambda: HMM,
    "HMMStream": lambda: HMMStream,
    "HigherOrderCategorical": lambda: HigherOrderCategorical,
    "IMM": lambda: IMM,
    "Independent": lambda: Independent,
    "Initial": lambda: Initial,
    "InverseWishart": lambda: InverseWishart,
    "Kim": lambda: Kim,
    "Kinematic": lambda: Kinematic,
    "LaplaceStream": lambda: LaplaceStream,
    "LinearGaussian": lambda: LinearGaussian,
    "LinearTurn": lambda: LinearTurn,
    "LogLikelihoods": lambda: LogLikelihoods,
    "LogNormal": lambda: LogNormal,
    "Logistic": lambda: Logistic,
    "Markov": lambda: Markov,
    "MaxEntropy": lambda: MaxEntropy,
    "Mixture": lambda: Mixture,
    "MixtureModel": lambda: MixtureModel,
    "MonomialMatrix": lambda: MonomialMatrix,
    "Multinomial": lambda: Multinomial,
    "NegativeBinomial": lambda: NegativeBinomial,
    "NonlinearGaussian": lambda: NonlinearGaussian,
    "NonlinearTurn": lambda: NonlinearTurn,
    "ParticleStream": lambda: ParticleStream,
    "Particles": lambda: Particles,
    "Poisson": lambda: Poisson,
    "RangeBearing": lambda: RangeBearing,
    "Posterior": lambda: Posterior,
    "RegressionObservation": lambda: RegressionObservation,
    "RegressionOffset": lambda: RegressionOffset,
    "Roles": lambda: Roles,
    "Seasonal": lambda: Seasonal,
    "SemiMarkov": lambda: SemiMarkov,
    "SequentialStream": lambda: SequentialStream,
    "SparseMarkov": lambda: SparseMarkov,
    "SparseMatrix": lambda: SparseMatrix,
    "StateSpace": lambda: StateSpace,
    "Structural": lambda: Structural,
    "StudentT": lambda: StudentT,
    "SwitchingLinear": lambda: SwitchingLinear,
    "SwitchingStream": lambda: SwitchingStream,
    "TurnMatrix": lambda: TurnMatrix,
    "UKF": lambda: UKF,
    "VonMises": lambda: VonMises,
    "ZeroInflated": lambda: ZeroInflated,
    "ZeroInflatedRegression": lambda: ZeroInflatedRegression,
}


@runtime_checkable
class _Saveable(Protocol):
    def save(self, path: PathLike) -> None: ...


def load(path: PathLike, functions: Mapping[str, object] | None = None) -> Any:
    """Load a saved model, stream or posterior.

    Parameters
    ----------
    path : path-like
        A file written by the `save` method of one, in this release or an earlier one.
    functions : mapping, optional
        The code that the model refers to, which files do not store: each function under the name of its argument,
        as in ``{"dynamics": f}``, and each custom class under its class name. If an argument holds different functions
        in several components, the later ones are "dynamics_2", "dynamics_3" and so on.

    Returns
    -------
    model, stream or Posterior
        An object of the type that was saved.

    Raises
    ------
    ModelError
        If the file is invalid, or `functions` lacks an entry.

    Examples
    --------
    >>> import tempfile
    >>> model = lt.HMM(2, lt.Poisson([3, 9]), [[0.9, 0.1], [0.2, 0.8]], "stationary")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     model.save(f"{directory}/model.json")
    ...     lt.load(f"{directory}/model.json") == model
    True
    """
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not a latentia file, or it is truncated: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != "latentia":
        raise ModelError(f'{path} is JSON, but not a latentia file: it lacks "format": "latentia".')
    if (version := document.get("version")) != FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {version!r}, but this release reads {FORMAT_VERSION}. Upgrade latentia."
        )
    try:
        value = decode_value(document["content"], functions or {}, get_saved_class)
    except LatentiaError as error:
        raise ModelError(t"Cannot load {path}: {error.message}") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: {type(error).__name__}: {error}.") from None
    # This comes last because a constructor's error names the field.
    if "checksum" in document and document["checksum"] != compute_checksum(document["content"]):
        raise ModelError(f"{path} is damaged: its content does not match its checksum.")
    if not issubclass(type(value), _Saveable):
        raise ModelError(f"{path} is damaged: it holds no model.")
    if isinstance(value, Model):  # A file does not record whether its parameters were estimated.
        value.record_fit_origin(FitOrigin())
    return value


def get_saved_class(saved_type: str) -> type:
    """Return the class that a registered type name refers to.

    Parameters
    ----------
    saved_type : str
        A key of `SAVED_TYPES`.

    Returns
    -------
    type
        The class whose `saved_type` attribute has that value.
    """
    return _SAVED_CLASSES[saved_type]()
