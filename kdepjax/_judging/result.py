"""The result of a test that says how a model fails."""

from typing import Any

import numpy as np
from jax import Array

from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.result import NOTABLE, TestResult
from kdepjax._numerics.host import is_concrete


class ModelResult(TestResult):
    """A `TestResult` whose `finding` says in words what is most off. That is empty if the p-value is above 0.1."""

    _plain = f"{TestResult._plain} finding"
    _findings: tuple[str, ...] = ()

    def __init__(self, verdict: Verdict, method: str, null_hypothesis: str, n_used: int, finding: Array) -> None:
        super().__init__(
            verdict._replace(kernel_pvalues=None), method=method, null_hypothesis=null_hypothesis, n_used=n_used
        )
        self._finding = finding

    @property
    def finding(self) -> Any:
        """For a batch of results, a list of them."""
        words = np.array([*self._findings, ""], object)
        return np.asarray(words[np.where(np.asarray(self.pvalue) <= NOTABLE, self._finding, -1)]).tolist()

    def _details(self) -> dict[str, str]:
        is_single = is_concrete(self.pvalue) and not np.ndim(self.pvalue)
        return super()._details() | ({"most off": self.finding} if is_single and self.finding else {})
