"""Find the hidden states behind a time series: hidden Markov models, Kalman and particle filters."""

# Each name is imported on first use, so that the command line starts quickly.
lazy from latentia.core.errors import CollapseError, DataError, FitWarning, LatentiaError, ModelError
lazy from latentia.core.threads import set_threads
lazy from latentia.emissions.base import Emission
lazy from latentia.emissions.beta import Beta
lazy from latentia.emissions.binomial import Bernoulli, Binomial
lazy from latentia.emissions.categorical import Categorical
lazy from latentia.emissions.gamma import Gamma
lazy from latentia.emissions.gaussian import Autoregressive, Gaussian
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
lazy from latentia.estimation.arima.selection import select_arima
lazy from latentia.estimation.backtest.run import run_backtest
lazy from latentia.estimation.fit import FitInterrupted, fit
lazy from latentia.estimation.many import fit_many
lazy from latentia.estimation.posterior.result import Posterior
lazy from latentia.estimation.posterior.sample import sample_posterior
lazy from latentia.estimation.result import Fit
lazy from latentia.estimation.selection import select
lazy from latentia.inference.ensemble.localization import GaspariCohn
lazy from latentia.inference.ensemble.method import EnKF
lazy from latentia.inference.kalman.nonlinear import EKF, UKF
lazy from latentia.inference.particles.method import Particles
lazy from latentia.inference.switching.method import IMM, Kim
lazy from latentia.information import cross_entropy, entropy, kl_divergence, log_loss
lazy from latentia.interop import from_hmmlearn
lazy from latentia.io.data import Data
lazy from latentia.io.movement import compute_movement
lazy from latentia.loading import load
lazy from latentia.models.cluster_weighted import ClusterWeighted
lazy from latentia.models.continuous.arima import ARIMA
lazy from latentia.models.continuous.factors import DynamicFactor
lazy from latentia.models.continuous.generalized import structural
lazy from latentia.models.continuous.linear import LinearGaussian
lazy from latentia.models.continuous.nonlinear import NonlinearGaussian
lazy from latentia.models.continuous.predefined import kinematic
lazy from latentia.models.continuous.state_space import StateSpace
lazy from latentia.models.continuous.switching import SwitchingLinear
lazy from latentia.models.continuous.turns import RangeBearing, coordinated_turn
lazy from latentia.models.hmm import HMM
lazy from latentia.models.mixture import MixtureModel
lazy from latentia.models.ode import discretize
lazy from latentia.parameters.priors import Dirichlet, InverseWishart
lazy from latentia.reporting.plots.dispatch import plot
lazy from latentia.transitions.initial import Initial
lazy from latentia.transitions.logistic import Logistic
lazy from latentia.transitions.markov import Markov
lazy from latentia.transitions.seasonal import Seasonal
lazy from latentia.transitions.semi_markov import SemiMarkov

__version__ = "0.2.0"
__all__ = [
    "ARIMA",
    "EKF",
    "HMM",
    "IMM",
    "UKF",
    "Autoregressive",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "ClusterWeighted",
    "CollapseError",
    "Data",
    "DataError",
    "Dirichlet",
    "DynamicFactor",
    "Emission",
    "EnKF",
    "Fit",
    "FitInterrupted",
    "FitWarning",
    "Gamma",
    "GaspariCohn",
    "Gaussian",
    "Independent",
    "Initial",
    "InverseWishart",
    "Kim",
    "LatentiaError",
    "LinearGaussian",
    "LogLikelihoods",
    "LogNormal",
    "Logistic",
    "Markov",
    "MaxEntropy",
    "Mixture",
    "MixtureModel",
    "ModelError",
    "Multinomial",
    "NegativeBinomial",
    "NonlinearGaussian",
    "Particles",
    "Poisson",
    "Posterior",
    "RangeBearing",
    "Seasonal",
    "SemiMarkov",
    "StateSpace",
    "StudentT",
    "SwitchingLinear",
    "VonMises",
    "ZeroInflated",
    "compute_movement",
    "coordinated_turn",
    "cross_entropy",
    "discretize",
    "entropy",
    "fit",
    "fit_many",
    "from_hmmlearn",
    "kinematic",
    "kl_divergence",
    "load",
    "log_loss",
    "plot",
    "run_backtest",
    "sample_posterior",
    "select",
    "select_arima",
    "set_threads",
    "structural",
]
