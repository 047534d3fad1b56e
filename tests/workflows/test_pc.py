import itertools
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kdepjax as kd


def pc_with_oracle(dag, **options):
    """Each column holds its own number, from which the oracle knows the nodes."""

    def test(x, y, z, *, key):
        return float(nx.is_d_separator(dag, int(x[0]), int(y[0]), set() if z is None else set(map(int, z[0]))))

    return kd.pc(np.tile(np.arange(len(dag)), (2, 1)), test=test, **options)


def colliders(dag):
    pairs = ((b, pair) for b in dag for pair in itertools.combinations(sorted(dag.predecessors(b)), 2))
    return {(b, a, c) for b, (a, c) in pairs if not dag.has_edge(a, c) and not dag.has_edge(c, a)}


def equivalence_class(dag, required):
    """The arrows of all graphs with the same skeleton and colliders, by trying every causal order."""
    arrows = set()
    for order in itertools.permutations(dag):
        other = nx.DiGraph(sorted(edge, key=order.index) for edge in dag.edges)
        if colliders(other) == colliders(dag) and set(required) <= set(other.edges):
            arrows |= set(other.edges)
    return arrows


@settings(max_examples=80)
@given(st.integers(0, 2**31), st.floats(0.3, 0.8), st.integers(0, 2))
@pytest.mark.slow
def test_an_oracle_gives_the_true_equivalence_class(seed, density, n_known):
    rng = np.random.default_rng(seed)
    order = rng.permutation(6)
    dag = nx.from_numpy_array(np.triu(rng.random((6, 6)) < density, 1)[order][:, order], create_using=nx.DiGraph)
    known = list(dag.edges)[:n_known]
    graph = pc_with_oracle(dag, forbidden=[edge[::-1] for edge in known])
    assert set(graph.to_networkx().edges) == equivalence_class(dag, known)
    assert graph.conflicts == []
    assert all(nx.is_d_separator(dag, *pair, set(given)) for pair, given in graph.separating_sets.items())


def test_a_hidden_common_cause_is_reported_as_a_conflict():
    dag = nx.DiGraph([(0, 1), (4, 1), (4, 2), (3, 2)])

    def test(x, y, z, *, key):
        return float(nx.is_d_separator(dag, x[0], y[0], set() if z is None else set(z[0])))

    graph = kd.pc(np.tile(np.arange(4), (2, 1)), test=test)
    assert (graph.directed_edges, graph.undirected_edges) == ([(0, 1), (3, 2)], [(1, 2)])
    assert [conflict.edge for conflict in graph.conflicts] == [(1, 2)]
    assert '"1" -> "2" [dir=none, style=dashed];' in graph.to_dot()
    assert "both directions" in graph._repr_html_()


def test_background_knowledge_prevails_and_its_clashes_are_reported():
    collider = partial(pc_with_oracle, nx.DiGraph([(0, 2), (1, 2)]))
    graph = collider(tiers=[[2], [0]])
    assert (graph.directed_edges, graph.conflicts[0].edge) == ([(1, 2), (2, 0)], (0, 2))
    graph = collider(forbidden=[(0, 2), (2, 0)])
    assert (graph.edges, graph.conflicts[0].edge) == ([(1, 2)], (0, 2))
    assert "0 (no edge) 2" in repr(graph)
    graph = collider(required=[(0, 1)])
    assert (graph.directed_edges, graph.conflicts[0].edge) == ([(0, 1)], (0, 1))
    with pytest.raises(ValueError, match="0 → 1 is required"):
        collider(required=[(0, 1)], tiers=[[1], [0]])
    with pytest.raises(ValueError, match="names the column 'x'"):
        collider(forbidden=[("x", 1)])


def test_a_random_test_gives_one_graph_in_any_column_order(rng):
    frame = pd.DataFrame(rng.normal(size=(9, 7)), columns=list("abcdefg"))

    def test(x, y, z, *, key):
        return kd.datasets.sinusoid(key, 1)[0].item() % 0.062

    first, second = (kd.pc(data, key=0, test=test) for data in (frame, frame[list("gbdfaec")]))
    assert first.edges
    for field in ("directed_edges", "undirected_edges", "separating_sets", "conflicts"):
        assert getattr(first, field) == getattr(second, field)


def test_a_test_gets_its_own_complete_rows_and_errors_name_columns():
    data, sizes = {"a": [1, 2, 3, 4, None], "b": [2, 1, 4, 3, 5], "word": list("uvuvu")}, []
    kd.pc(data, test=lambda x, y, z, key: sizes.append(len(x)) or 1.0, nan_policy="omit")
    assert sorted(sizes) == [4, 4, 5]
    with pytest.raises(TypeError, match=r"'word'.*needs numbers"):
        kd.pc(data, test=kd.fisher_z_test, nan_policy="omit")
    with pytest.raises(ValueError, match="p-value is nan"):
        kd.pc(data, test=lambda *data, key: np.nan, nan_policy="omit")


@pytest.mark.slow
@pytest.mark.parametrize("screen", [False, True])
def test_the_default_test_finds_curved_edges_among_labels_and_gaps(screen, rng):
    a, b, e, f, g = rng.normal(size=(5, 600))
    c = np.abs(a) + np.sin(b) + e / 2
    frame = pd.DataFrame({"a": a, "b": b, "c": c, "d": np.where(c + f > 1, "high", "low"), "g": g})
    frame.loc[:20, "g"] = np.nan
    graph = kd.pc(frame, key=0, alpha=0.005, nan_policy="omit", screen=screen)
    assert graph.edges == graph.directed_edges == [("a", "c"), ("b", "c"), ("c", "d")]


def test_copied_columns_and_odd_results_are_named(rng):
    a, b = rng.normal(size=(2, 30))
    with pytest.warns(UserWarning, match="'a' and 'twice' determine each other"):
        kd.pc({"a": a, "b": b, "twice": 2 * a}, test=kd.fisher_z_test)
    with pytest.raises(TypeError, match="one p-value, got True"):
        kd.pc({"a": a, "b": b}, test=lambda *data, key: True)
