"""Partition trees."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcnum

IMAGE_KINDS = ["neighbor", "cross", "halves"]


def groups(children):
    return [[child for child in row if child >= 0] for row in children.tolist()]


def scopes_by_layer(tree):
    scopes, layers = [[variable] for variable in range(tree.variables)], []
    for children in tree.layers:
        layers.append([sorted(v for child in group for v in scopes[child]) for group in groups(children)])
        scopes += layers[-1]
    return layers


def assert_partitions(tree, variables):
    assert tree.variables == variables
    layers = scopes_by_layer(tree)
    for scopes in layers:
        assert sorted(v for scope in scopes for v in scope) == list(range(variables))
    assert len(layers[-1]) == 1
    arities = {len(group) for children in tree.layers for group in groups(children)}
    assert arities <= ({2, 3} if variables > 1 else {1})
    assert pcnum.Circuit.random(tree, 1, 2).scopes()[variables:] == [scope for layer in layers for scope in layer]


@given(st.integers(1, 33), st.integers(1, 33), st.sampled_from(IMAGE_KINDS))
def test_every_layer_of_an_image_tree_holds_each_pixel_once(height, width, kind):
    tree = pcnum.image_tree(height, width, kind)
    assert tree.image_shape == (height, width)
    assert_partitions(tree, height * width)


@given(st.integers(1, 100), st.sampled_from(["balanced", "random"]), st.integers(0, 9))
def test_every_layer_of_a_table_tree_holds_each_column_once(variables, kind, seed):
    tree = pcnum.table_tree(variables, kind, seed=seed)
    assert tree.image_shape is None
    assert len(tree.layers) == max(1, variables.bit_length() - 1)
    assert_partitions(tree, variables)


@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_a_28_by_28_tree_has_14_three_way_merges(kind):
    layers = pcnum.image_tree(28, 28, kind).layers
    assert [len(children) for children in layers] == [14 * 28, 14 * 14, 7 * 14, 7 * 7, 3 * 7, 3 * 3, 3, 1]
    assert [sum(len(group) == 3 for group in groups(children)) for children in layers] == [0, 0, 0, 0, 7, 3, 3, 1]


@pytest.mark.parametrize(
    ("kind", "count", "expected"),
    [
        ("neighbor", 8, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ("neighbor", 7, [[0, 1], [2, 3], [4, 5, 6]]),
        ("cross", 8, [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("cross", 7, [[0, 2], [1, 3], [4, 5, 6]]),
        ("cross", 6, [[0, 2], [1, 3], [4, 5]]),
        ("cross", 5, [[0, 2], [1, 3, 4]]),
        ("halves", 8, [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("halves", 7, [[0, 3], [1, 4], [2, 5, 6]]),
    ],
)
def test_each_kind_pairs_rows_and_columns_its_own_way(kind, count, expected):
    assert groups(pcnum.image_tree(count, 1, kind).layers[0]) == expected
    assert groups(pcnum.image_tree(1, count, kind).layers[0]) == expected


def test_rows_merge_first_and_pixels_are_numbered_row_by_row():
    assert scopes_by_layer(pcnum.image_tree(2, 4))[:2] == [
        [[0, 4], [1, 5], [2, 6], [3, 7]],
        [[0, 1, 4, 5], [2, 3, 6, 7]],
    ]


def test_a_balanced_tree_keeps_the_order_and_a_random_one_follows_its_seed():
    assert groups(pcnum.table_tree(5).layers[0]) == [[0, 1], [2, 3, 4]]
    first, again, other = (pcnum.table_tree(20, "random", seed=seed).layers[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pcnum.image_tree(0, 3), "height.*not 0"),
        (lambda: pcnum.image_tree(3, -1), "width.*not -1"),
        (lambda: pcnum.image_tree(2.0, 3), "height.*not 2.0"),
        (lambda: pcnum.image_tree(True, 3), "height.*not True"),
        (lambda: pcnum.image_tree(3, 3, "neighbour"), "'neighbour'; choose from neighbor, cross, halves"),
        (lambda: pcnum.image_tree(10**6, 10**6), "pixels.*1,000,000"),
        (lambda: pcnum.table_tree(0), "variables.*not 0"),
        (lambda: pcnum.table_tree(10**12), "variables.*1,000,000"),
        (lambda: pcnum.table_tree(4, "cross"), "'cross'; choose from balanced, random"),
        (lambda: pcnum.table_tree(4, "random", seed=-1), "seed.*not -1"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
