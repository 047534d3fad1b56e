"""What every test returns."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kdepjax._display import Display, Displayed
from kdepjax._inputs.options import as_probability
from kdepjax._nulls.laws import Law, Resampled, Verdict
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core
from kdepjax.kernels._base import describe

INDEPENDENT = "x and y are independent"
MUTUALLY_INDEPENDENT = "the variables are mutually independent"
CONDITIONALLY_INDEPENDENT = "x and y are independent given z"
SAME_DISTRIBUTION = "the samples have the same distribution"


class TestResult(Displayed, Pytree):
    """The outcome of a test, as a pytree. Under `vmap` its arrays gain a leading axis.

    Attributes:
        statistic: the observed value; large ones speak against the null hypothesis.
        pvalue: NaN if traced data was not finite.
        n_used: the number of rows tested, over all samples.
        kernels: a tuple of the kernels as used, bandwidths filled in: x's and y's, each a tuple if a list was given,
            or those of the pooled samples. The default tests give the ones that saw the strongest effect.
        kernel_pvalues: where several kernels were joined, each one's own p-value, uncorrected; otherwise None.
            Which kernels the default tests try is not fixed.
        method: the statistic and its null distribution, in words.
        null_hypothesis: in words.

    Example:
        >>> import kdepjax as kd
        >>> result = kd.hsic_test(range(50), range(50), key=0)
        >>> print(f"{result.pvalue:.3f}", result.n_resamples, result.statistic > result.critical_value(0.05))
        0.001 999 True
    """

    __test__ = False  # not for pytest to collect

    def __init__(
        self, verdict: Verdict, *, method: str, null_hypothesis: str, n_used: int, kernels: tuple[Any, ...] = ()
    ) -> None:
        self.statistic, self.pvalue, self._law, self.kernel_pvalues, _ = verdict
        self.method = method
        self.null_hypothesis = null_hypothesis
        self.n_used = n_used
        self.kernels = kernels

    @property
    def null_distribution(self) -> Array | None:
        """The resampled statistics, of shape (n_resamples,); None for a null in closed form."""
        return self._law.shown() if isinstance(self._law, Resampled) else None

    @property
    def n_resamples(self) -> int:
        """How many resamples were drawn, which may exceed the number asked for; 0 for a null in closed form."""
        return 0 if self.null_distribution is None else self.null_distribution.shape[-1]

    def critical_value(self, alpha: ArrayLike = 0.05) -> Array:
        """The test rejects at level alpha if the statistic exceeds this. Infinite if resamples are too few for that."""
        return _critical_value(self._law, self.pvalue, as_probability("alpha", alpha).astype(self.pvalue.dtype))

    def _details(self) -> dict[str, Any]:
        details = {"statistic": self.statistic, "pvalue": self.pvalue}
        return details if self.kernel_pvalues is None else details | {"kernels": self.kernels}

    def _display(self) -> Display:
        resamples = f", {self.n_resamples} resamples" if self.n_resamples else ""
        details = {"null hypothesis": self.null_hypothesis} | {k: describe(v) for k, v in self._details().items()}
        return Display(f"{self.method} ({self.n_used} rows{resamples})", [(f"{k}:", v) for k, v in details.items()])


@core
def _critical_value(law: Law, pvalue: Array, alpha: Array) -> Array:
    if pvalue.ndim:
        return jax.vmap(_critical_value, (0, 0, None))(law, pvalue, alpha)
    if alpha.ndim:
        return jax.vmap(_critical_value, (None, None, 0))(law, pvalue, alpha)
    return jnp.where(jnp.isnan(pvalue), jnp.nan, law.critical_value(alpha))
