"""The two-sample test that takes linear time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.matrix import Gram
from kdepjax._inputs.options import Key, as_count, as_key, check_choice
from kdepjax._inputs.reading import NanPolicy
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.variable import Data
from kdepjax._measures.arguments import read_two_samples
from kdepjax._measures.mmd import check_linear_rows, linear_terms, shuffled_rows
from kdepjax._nulls.laws import Normal, Verdict
from kdepjax._nulls.ranking import rank_observed
from kdepjax._nulls.result import SAME_DISTRIBUTION, TestResult
from kdepjax._numerics.arithmetic import epsilon_of, positive_or_one, safe_sqrt
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import nth_key, random_order
from kdepjax._runtime import core
from kdepjax.kernels import Kernel
from kdepjax.kernels._base import fit_kernel


def linear_mmd_test(
    x: Data, y: Data, kernel: Any, key: Key | None, null: str, n_resamples: int, nan_policy: NanPolicy
) -> TestResult:
    check_choice("with estimator='linear', null", null, ("normal", "permutation"))
    n_resamples, key = as_count("n_resamples", n_resamples), as_key(key, None if null == "normal" else f"null={null!r}")
    kernel, data = read_two_samples(x, y, kernel, nan_policy)
    check_linear_rows(data.samples)
    return _compiled_test(kernel, data.samples, key, null, n_resamples)


def _key_from(sample: Sample) -> Array:
    """A checksum as the key. One fixed shuffle would not do: it pairs the same ranks in every sorted sample."""
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(sample.parts[0]).astype(jnp.float32), jnp.uint32)
    return jax.random.key(jnp.sum(bits, dtype=jnp.uint32))


@core(static="null n_resamples")
def _compiled_test(kernel: Kernel, samples: list[Sample], key: Any, null: str, n_resamples: int) -> TestResult:
    pooled, m = stack_samples(samples), len(samples[0])
    kernel = fit_kernel(kernel, pooled)
    gram = Gram.of(kernel, pooled)
    x_rows, y_rows = shuffled_rows(samples, _key_from(pooled) if key is None else key)
    terms = linear_terms(gram, x_rows, m + y_rows)

    def permuted(index: Array) -> Array:
        return jnp.mean(linear_terms(gram, *jnp.split(random_order(nth_key(key, index), len(pooled)), [m])))

    if null == "normal":
        verdict = _normal_null(terms)
    else:
        resampled = batched_map(permuted, jnp.arange(n_resamples), item_size=len(pooled) * pooled.width)
        verdict = rank_observed(jnp.append(terms.mean(), resampled))
    method = f"MMD test, linear estimator, {null} null"
    return TestResult(
        verdict, method=method, null_hypothesis=SAME_DISTRIBUTION, n_used=4 * len(terms), kernels=(kernel,)
    )


def _normal_null(terms: Array) -> Verdict:
    size = jax.lax.stop_gradient(jnp.max(jnp.abs(terms)))
    scaled = terms / positive_or_one(size)
    # Equal, non-zero terms have no spread: they are the strongest evidence there is, not constant data.
    error = jnp.maximum(safe_sqrt(jnp.var(scaled, ddof=1) / len(terms)), epsilon_of(terms))
    verdict = Normal(jnp.zeros_like(size), size * error).verdict(terms.mean(), scaled.mean() / error)
    # Under the null each term is as likely negative as positive, which limits what a few of them can show.
    return verdict._replace(pvalue=jnp.maximum(verdict.pvalue, 0.5 ** jnp.sum(terms != 0, dtype=terms.dtype)))
