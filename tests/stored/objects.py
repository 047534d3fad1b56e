"""The objects in the stored files, and a use of each. `python -m tests.stored.objects FILE` writes such a file.

A file is written once, by the release that it stands for, and is never written again.
"""

import operator
import pickle
import sys
from functools import cache

import jax
import numpy as np
import pandas as pd

import kdepjax as kd
from kdepjax import kernels, operators, selection

X, Y, Z = np.random.default_rng(0).normal(size=(3, 16, 2))
Y += X**2
TABLE = pd.DataFrame({"size": X[:, 0], "kind": list("abab") * 4})
KINDS = ["a", "b"]


def of_kernel(kernel):
    return kernel(X[:3], Y[:2]), kd.hsic(X, Y, kernel_x=kernel)


def of_result(result):
    used = [kernel(X[:2]) for kernel in jax.tree.leaves(result.kernels, lambda k: isinstance(k, kernels.Kernel))]
    return result.statistic, result.pvalue, result.critical_value(0.2), result.null_distribution, used


def of_operator(op):
    function = kd.mean_embedding(X, kernel=op.kernel_x)
    return op(function)(Y[:3]), (op.T @ op).hs_norm()


@cache
def monitor():
    return kd.Monitor.fit(np.random.default_rng(1).normal(size=(60, 2)), key=0, run_length=10)


OBJECTS = {
    "gaussian": (lambda: kernels.Gaussian("per_column").fit(X), of_kernel),
    "unfitted": (lambda: kernels.Laplace() + kernels.Matern(nu=2.5) * kernels.RationalQuadratic(), of_kernel),
    "dot products": (lambda: 2 * kernels.Linear().on(0) + kernels.Polynomial() * kernels.Exponential(0.1), of_kernel),
    "distance": (lambda: kernels.Distance(0.5) + kernels.Delta().on(slice(1)), of_kernel),
    "deep": (lambda: kernels.Deep(operator.mul, 0.5, kernels.Gaussian()), of_kernel),
    "precomputed": (lambda: kernels.Precomputed(np.eye(3) + 1), lambda kernel: kernel([0, 2])),
    "nystrom": (lambda: kernels.nystrom(None, X, rank=4, key=0), lambda k: (k.features(Y), of_kernel(k))),
    "fourier": (lambda: kernels.random_fourier(kernels.Laplace(), X, rank=4, key=0), lambda k: k.features(Y)),
    "labels": (lambda: kd.labels(np.arange(16) % 3), lambda labels: kd.hsic(X, labels)),
    **{
        null: (lambda null=null: kd.hsic_test(X, Y, key=0, null=null, n_resamples=15), of_result)
        for null in ("permutation", "gamma", "saddlepoint", "shift")
    },
    "low rank": (lambda: kd.dcov_test(X, Y, key=0, rank=4, n_resamples=15), of_result),
    "linear time": (lambda: kd.mmd_test(X, Y, estimator="linear"), of_result),
    "independence": (lambda: kd.independence_test(X, Y, key=0, n_resamples=15), of_result),
    "two samples": (lambda: kd.two_sample_test(X, Y, key=0, n_resamples=15), of_result),
    "fisher": (lambda: kd.fisher_z_test(X[:, 0], Y[:, 0]), of_result),
    "conditional": (
        lambda: kd.conditional_independence_test(X[:, 0], Y[:, 0], Z, key=0),
        lambda result: (of_result(result), result.explained_x, result.explained_y),
    ),
    "classifier": (
        lambda: kd.classifier_test(TABLE, Y, key=0, steps=6, n_resamples=15),
        lambda result: (of_result(result), result.ranked_rows, result.score(TABLE, Y), result.predict(TABLE, Y)),
    ),
    "interval": (lambda: kd.hsic_interval(X, Y), lambda interval: (*interval, interval.high)),
    "witness": (lambda: kd.mmd_witness(TABLE[:7], TABLE[7:]), lambda f: ((f + f)(TABLE), f.norm())),
    "hsic witness": (lambda: kd.hsic_witness(X, Y), lambda f: f(Y, X)),
    "covariance": (lambda: operators.covariance(X, Y), of_operator),
    "power": (
        lambda: operators.covariance(X, rank=4, key=0).power(-0.5, epsilon=0.1),
        lambda op: op(kd.mean_embedding(Y, kernel=op.kernel_x))(Z),
    ),
    "paired": (
        lambda: operators.conditional_covariance(X[:, 0], Y, Z[:, 0], pair="x", epsilon=0.1),
        of_operator,
    ),
    "ridge": (lambda: operators.kernel_ridge(X, Y, epsilon=0.1), lambda f: (f(Z), f.loo_residuals)),
    "conditional mean": (lambda: operators.conditional_mean(X, TABLE.kind, epsilon=0.1), lambda f: f(Z[0])(KINDS)),
    "low-rank mean": (lambda: operators.conditional_mean(X, Y, rank=4, key=0), lambda f: f(Z[0])(Y)),
    "selection": (
        lambda: selection.search(selection.mmd_power, [kernels.Gaussian(1), kernels.Gaussian(2)], X, Y),
        lambda found: (of_kernel(found.kernels), found.history, found.diverged),
    ),
    "table": (lambda: kd.pairwise_dependence(TABLE, key=0), lambda table: table.to_frame().iloc[:, 2:].to_numpy()),
    "study": (lambda: kd.Study(np.float32([[0.3, 0.01]]), {"n": [20]}), lambda study: study.rejection_rate()),
    "graph": (
        lambda: kd.pc(np.c_[X, X.sum(axis=1) + Z[:, 0] / 9], test=kd.fisher_z_test, forbidden=[(0, 2), (2, 0)]),
        lambda graph: (graph.edges, graph.pvalues, graph.conflicts[0].edge, graph.to_networkx().size()),
    ),
    "comparison": (
        lambda: kd.compare(TABLE.assign(y=Y[:, 0]), X[:, 1] > 0, key=0, n_resamples=15),
        lambda found: (found.pvalue, found.to_frame().select_dtypes("number").to_numpy(), found.is_label),
    ),
    "lags": (
        lambda: kd.lagged_dependence(X, Y, key=0, lags=[-1, 0, 2], n_resamples=15),
        lambda profile: (profile.pvalue, profile.threshold, profile.to_frame().to_numpy()),
    ),
    "features": (
        lambda: kd.select_features(np.c_[X, Z], X[:, 1] + Y[:, 0] / 50, key=0, alpha=0.5),
        lambda found: (found.selected, found.to_frame().to_numpy(), found.n_columns),
    ),
    "changes": (
        lambda: kd.change_points(np.r_[X, Z + np.array([0, 9])], key=0),
        lambda found: (found.to_frame().location.to_numpy(), found.pvalue, found.columns, found.n_rows),
    ),
    "alarm": (
        lambda: monitor().update(Y + np.array([0, 9]))[1],
        lambda alarm: (alarm.raised, alarm.row, alarm.columns, alarm.start, alarm.statistics, alarm.threshold),
    ),
    "monitor": (monitor, lambda watching: (watching.update(Y)[1].statistics, watching.check(Y).effect)),
    "components": (lambda: operators.correlation(X, Y).svd(2)[2], lambda functions: functions(Z)),
    "tuned ridge": (lambda: operators.kernel_ridge(X, 9 + Y), lambda f: f(Z)),
    "tuned mean": (lambda: operators.conditional_mean(X, Y), lambda mean: mean.expect(Y, Z)),
    "balance": (lambda: kd.balance(X, X[3:], key=0), lambda found: (found.weights, found.mmd2_after)),
    "scores": (lambda: kd.score_models(X, {"a": Y}, key=0), lambda found: (found.mmd2, found.high)),
    "stein": (lambda: kd.stein_test(X, scores=-X, key=0, n_resamples=15), of_result),
    "test in clusters": (
        lambda: kd.independence_test(X, Y, key=0, clusters=np.arange(16) % 12, n_resamples=15),
        of_result,
    ),
}


def values_of(name, stored):
    return [np.asarray(leaf, float).tolist() for leaf in jax.tree.leaves(OBJECTS[name][1](stored))]


if __name__ == "__main__":
    made = {name: make() for name, (make, _) in OBJECTS.items()}
    with open(sys.argv[1], "xb") as file:
        pickle.dump({name: (pickle.dumps(own), values_of(name, own)) for name, own in made.items()}, file)
