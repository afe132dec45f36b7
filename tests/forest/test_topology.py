import numpy as np
import pytest

from tinyforest.forest.topology import TreeTopology


def parse_topology(*trees):
    """Trees in breadth-first order, S for a split."""
    return TreeTopology(
        np.array([len(tree) for tree in trees]), np.array([node == "S" for node in "".join(trees)])
    )


def test_breadth_first_order_determines_children_and_depths():
    trees = parse_topology("S.S..", ".", "S..")
    assert trees.left.tolist() == [1, 1, 3, 3, 4, 5, 7, 7, 8]
    assert trees.depth.tolist() == [0, 1, 1, 2, 2, 0, 0, 1, 1]


def test_prune_removes_descendants():
    pruned, nodes = parse_topology("SSS..S...").prune(np.arange(9) == 2)
    assert (pruned.is_split.tolist(), nodes.tolist()) == ([True, True, False, False, False], [0, 1, 2, 3, 4])


def test_from_links_reorders_breadth_first():
    ordered, nodes = TreeTopology.from_links(
        np.array([0]), np.array([1, 2, -1, -1, -1]), np.array([4, 3, -1, -1, -1])
    )
    assert (ordered.is_split.tolist(), nodes.tolist()) == ([True, True, False, False, False], [0, 1, 4, 2, 3])


@pytest.mark.parametrize(("tree", "message"), [("S.", "lacks"), ("...", "lacks"), (".S.", "cycle")])
def test_invalid_topology_is_rejected(tree, message):
    with pytest.raises(ValueError, match=message):
        parse_topology(tree)


@pytest.mark.parametrize(("right", "message"), [(0, "cycle"), (3, "out of range"), (-1, "out of range")])
def test_invalid_links_are_rejected(right, message):
    with pytest.raises(ValueError, match=message):
        TreeTopology.from_links(np.array([0]), np.array([1, -1, -1]), np.array([right, -1, -1]))
