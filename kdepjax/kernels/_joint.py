"""A kernel on two variables side by side."""

from kdepjax._inputs.sample import Sample, join_columns
from kdepjax._numerics.pairs import Entries
from kdepjax.kernels._base import BlockKernel, Kernel


class Joint(BlockKernel):
    """first(a₁, b₁) · second(a₂, b₂), on rows that hold the first variable's columns and then the second's."""

    def __init__(
        self, first: Kernel, second: Kernel, shapes: tuple[tuple[int, ...], tuple[int, ...]], cut: int
    ) -> None:
        self.first = first
        self.second = second
        self._shapes = shapes
        self._cut = cut

    def _entries(self, sample: Sample, *, for_centring: bool) -> Entries:
        columns = range(self._cut), range(self._cut, sample.width)
        first, second = (
            kernel._entries(sample.columns(own)._replace(row_shape=shape), for_centring=False)
            for kernel, own, shape in zip((self.first, self.second), columns, self._shapes, strict=True)
        )
        return lambda pairs: first(pairs) * second(pairs)


def paired_with(kernel: Kernel, sample: Sample, kernel_z: Kernel, z: Sample) -> tuple[Kernel, Sample]:
    """The variable (sample, z) under the product of two fitted kernels."""
    return Joint(kernel, kernel_z, (sample.row_shape, z.row_shape), sample.width), join_columns(sample, z)
