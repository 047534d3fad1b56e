"""Rows as classes, of which only equality matters."""

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._numerics.arithmetic import class_sums, positive_or_one
from kdepjax._numerics.orders import hashed
from kdepjax._numerics.sorting import cell_sizes, count_below, count_below_and_up_to, first_equal, sort_floats


def classes(sample: Sample, marks: Array | None = None) -> Array:
    """Numbers the distinct rows from 0, by falling frequency. Their names do not matter, but their order decides ties.

    With `marks`, an unsigned integer for each row, the order does not matter. Ties then go by the marks of each class,
    and only where those agree too by its name.
    """
    rows, identities = jnp.arange(len(sample), dtype=jnp.int32), sample.identities().T
    first = first_equal(identities)
    if marks is None:
        # In an order of the column's own. By first appearance, the numbers of any two would follow the rows.
        ties = [hashed(hashed(rows) + jnp.sum(hashed(hashed(rows) + first.astype(jnp.uint32)), dtype=jnp.uint32))]
    else:
        ties = [class_sums(marks, first, len(sample)), *identities]
    order = jax.lax.sort([-cell_sizes(first), *ties, rows], num_keys=1 + len(ties))[-1]
    return rows.at[order].set(rows)[first]


def class_indicators(sample: Sample, count: int, known: Sample | None = None, marks: Array | None = None) -> Array:
    """Shape (count, n), for one column: an indicator for each of the commonest classes, which the others share.

    The classes are counted in `known` if that is given. Otherwise a class of one row shows nothing, and has none.
    `marks` are as in `classes`.
    """
    if known is None:
        found = classes(sample, marks)
        found = jnp.where(cell_sizes(found)[found] > 1, found % count, -1)
    else:
        keys, numbers = jax.lax.sort([label_keys(known)[:, 0], classes(known)], num_keys=1)
        wanted = label_keys(sample)[:, 0]
        at = jnp.minimum(count_below(keys, wanted), len(keys) - 1)
        found = jnp.where(keys[at] == wanted, numbers[at], at + count // 2) % count
    return jax.nn.one_hot(found, count, dtype=sample.dtype, axis=0)


def label_weights(labels: Sample) -> Array:
    """For each column, the squared distance between classes that gives it the mean squared distance of a score."""
    keys = label_keys(labels).T
    below, up_to = jax.vmap(count_below_and_up_to, out_axes=1)(sort_floats(keys), keys).astype(labels.dtype)
    return 2 / positive_or_one(1 - jnp.mean(up_to - below, axis=1) / len(labels))


def without_repeats(sample: Sample) -> Sample:
    """The sample with each column that repeats an earlier one made constant."""
    parts = jnp.stack(sample.parts)
    same = jax.lax.map(lambda column: jnp.all(parts == column[..., None], axis=(0, 1)), jnp.moveaxis(parts, 2, 0))
    repeats = jnp.tril(same, -1).any(axis=1)
    return sample._replace(parts=tuple(jnp.where(repeats, 0, part) for part in sample.parts))


def label_keys(sample: Sample) -> Array:
    """One float per label that is equal where the labels are, and otherwise all but never."""
    codes = sample.columns(sample.label_columns).for_user().astype(jnp.uint32)
    bits = (codes ^ (codes >> 30)) & (2**30 - 1)  # unsigned, or the shift would fold c onto −c − 1
    return jax.lax.bitcast_convert_type(bits + 2**23, jnp.float32).astype(sample.dtype)
