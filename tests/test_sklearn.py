import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import simulate_two_levels

import latentia as lt
from latentia.sklearn import EXPECTED_FAILED_CHECKS, HMMClassifier, HMMEstimator

Y, STATES = simulate_two_levels()
X = Y[:, None]


def test_grid_search_through_a_pipeline_finds_the_number_of_states():
    pipeline = make_pipeline(StandardScaler(), HMMEstimator(starts=2))
    search = GridSearchCV(pipeline, {"hmmestimator__n_states": [1, 2]}, cv=TimeSeriesSplit(3), error_score="raise")
    assert search.fit(X).best_params_ == {"hmmestimator__n_states": 2}
    assert (search.predict(X) == STATES).all()


def test_clone_is_unfitted_and_keeps_its_parameters():
    estimator = HMMEstimator(2, lt.Autoregressive(1), lt.Markov(prior=lt.Dirichlet(2)), starts=1).fit(X)
    cloned = clone(estimator)
    assert cloned.get_params() == estimator.get_params()
    with pytest.raises(NotFittedError):
        cloned.predict(X)
    assert cloned.fit(X).model_ == pickle.loads(pickle.dumps(estimator)).model_
    assert cloned.score(X) == pytest.approx(cloned.model_.log_likelihood(X) / 199)
    assert cloned.score_samples(X).sum() == pytest.approx(cloned.model_.log_likelihood(X))


def test_features_never_depend_on_later_rows():
    noisy = X + np.random.default_rng(0).normal(0, 3, X.shape)
    estimator = HMMEstimator(starts=2).fit(noisy)
    assert estimator.transform(noisy)[:90] == pytest.approx(estimator.transform(noisy[:90]))
    assert estimator.predict_proba(noisy)[:90] != pytest.approx(estimator.predict_proba(noisy[:90]))
    assert make_pipeline(HMMEstimator(starts=2), LogisticRegression()).fit(X, STATES).score(X, STATES) > 0.98


def test_dataframe_keeps_its_sequences_and_its_index():
    frame = pd.DataFrame({"id": np.arange(200) // 50, "y": Y}, index=np.arange(200) + 7)
    estimator = HMMEstimator(by="id", starts=2).set_output(transform="pandas").fit(frame)
    assert estimator.fit_.log_likelihood == pytest.approx(estimator.model_.log_likelihood(list(Y.reshape(4, 50))))
    features = estimator.transform(frame)
    assert list(features) == ["prob_0", "prob_1"]
    assert features.index.equals(frame.index)


def test_sequence_lengths_passed_as_y_are_rejected():
    with pytest.raises(lt.DataError, match="lengths="):
        HMMEstimator().fit(X, [120, 80])


@pytest.mark.filterwarnings("ignore")
def test_only_the_declared_estimator_checks_fail():
    results = check_estimator(HMMEstimator(starts=1, max_iter=5), expected_failed_checks=EXPECTED_FAILED_CHECKS)
    assert {result["check_name"] for result in results if result["status"] == "xfail"} == set(EXPECTED_FAILED_CHECKS)


def test_array_of_text_is_accepted_by_a_categorical_emission():
    symbols = np.array(["a", "b"], object)[STATES][:, None]
    assert (HMMEstimator(2, lt.Categorical()).fit(symbols).predict(symbols) == STATES).all()


def simulate_classes():
    """Return sequences whose classes differ only in their transitions, and the labels."""
    matrices = {"persistent": [[0.9, 0.1], [0.1, 0.9]], "alternating": [[0.2, 0.8], [0.8, 0.2]]}
    labels = ["persistent", "persistent", "alternating"] * 8
    models = [lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), matrices[label], [0.5, 0.5]) for label in labels]
    return [model.sample(30 + seed, seed=seed).observations for seed, model in enumerate(models)], labels


def test_classifier_separates_classes_by_their_dynamics():
    sequences, labels = simulate_classes()
    assert cross_val_score(HMMClassifier(starts=2), sequences, labels, cv=2, error_score="raise").min() == 1


@pytest.mark.parametrize("class_prior, expected_prior", [(None, [1 / 3, 2 / 3]), ([0.9, 0.1], [0.9, 0.1])])
def test_classifier_follows_bayes_rule(class_prior, expected_prior):
    sequences, labels = simulate_classes()
    classifier = clone(HMMClassifier(starts=1, class_prior=class_prior)).fit(sequences, labels)
    prefixes = np.array([sequence[:3] for sequence in sequences])
    prefixes[0, 1] = np.nan
    log_likelihoods = [[model.log_likelihood(prefix) for model in classifier.models_] for prefix in prefixes]
    expected = softmax(np.log(expected_prior) + log_likelihoods, axis=1)
    for samples in (prefixes, prefixes[:, :, 0], prefixes.tolist()):
        assert classifier.predict_proba(samples) == pytest.approx(expected)
    assert classifier.predict_proba(prefixes[:1]) == pytest.approx(expected[:1])


def test_classifier_reads_dataframes():
    sequences, labels = simulate_classes()
    frames = pd.Series([pd.DataFrame(sequence, columns=["speed"]) for sequence in sequences], dtype=object)
    assert HMMClassifier(starts=1).fit(frames, labels).score(frames, labels) == 1


def test_classifier_scores_a_symbol_that_one_class_lacks():
    classifier = HMMClassifier(1, lt.Categorical()).fit(["AABA", "ABAA", "ACCA", "CCAC"], [0, 0, 1, 1])
    assert classifier.predict(["AAC", "BA"]).tolist() == [1, 0]


def test_classifier_rejects_invalid_arguments():
    sequences, labels = simulate_classes()
    with pytest.raises(lt.DataError, match="23 labels, but X has 24 sequences"):
        HMMClassifier().fit(sequences, labels[1:])
    with pytest.raises(lt.DataError, match="groupby"):
        HMMClassifier().fit(pd.DataFrame({"y": Y}), STATES)
    with pytest.raises(lt.ModelError, match="class_prior"):
        HMMClassifier(class_prior=[1.0]).fit(sequences, labels)
    with pytest.raises(NotFittedError):
        HMMClassifier().predict(sequences)
