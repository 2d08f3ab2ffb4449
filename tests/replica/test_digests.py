"""The digest by which states are compared, and the sketch by which gradients are."""

import math

import pytest
import torch

from titan_elastic.replica.tensors import Digest, row_sums, sketch, squared_norm


def on_the_host(tensors):
    return Digest(tensors).value()


def as_on_a_gpu(tensors):
    return Digest(torch.cat(row_sums(each.reshape(-1))) for each in tensors).value()


both_ways = pytest.mark.parametrize("digest", [on_the_host, as_on_a_gpu])


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
@pytest.mark.parametrize("length", [10, 4097, 70_001])
def test_the_digest_sees_swaps_and_flips_that_a_sum_misses(digest, dtype, length):
    dice = torch.Generator().manual_seed(length)
    values = torch.randint(1, 100, [length], generator=dice).to(dtype)
    before = digest([values])
    for _ in range(50):
        one, other = torch.randint(length, [2], generator=dice).tolist()
        swapped, flipped = values.clone(), values.clone()
        swapped[[one, other]] = values[[other, one]]
        flipped.view(torch.uint8).view(length, -1)[[one, other], -1] ^= 0x80
        assert (digest([swapped]) == before) == (values[one] == values[other])
        assert digest([flipped]) != before
    assert digest([values, swapped[:3]]) != digest([swapped[:3], values])


@both_ways
def test_the_digest_sees_changes_to_a_whole_matrix(digest):
    matrix = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0))
    odd_columns, corners = matrix.clone(), matrix.clone()
    odd_columns[:, 1::2] *= -1
    corners.view(torch.int32)[:2, :2] += torch.tensor([[1, -1], [-1, 1]], dtype=torch.int32)
    changed = [matrix, -matrix, matrix.flip(0), matrix.flip(1), matrix.T, odd_columns, corners]
    assert len({digest([each]) for each in changed}) == len(changed)
    assert digest([matrix.T]) == digest([matrix.T.clone()])


@pytest.mark.parametrize("seed", range(10))
def test_two_sketches_are_about_as_far_apart_as_their_tensors(seed):
    dice = torch.Generator().manual_seed(seed)
    one = [torch.randn(300, 50, generator=dice), None, torch.ones(7)]
    everywhere = [one[0] + 0.01, None, one[2]]
    in_one_place = [one[0], None, one[2] + torch.eye(7)[3]]
    for other in everywhere, in_one_place:
        expected = math.sqrt(squared_norm([one[0] - other[0], one[2] - other[2]]).value())
        found = math.dist(sketch(one, seed), sketch(other, seed)) / math.sqrt(16)
        assert 0.3 < found / expected < 3
