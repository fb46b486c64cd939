"""Only the rows that a slice reads are computed."""

import pytest
import torch
from torch import nn

import triweld as tw
from tests.graph.passes.rewrites import assert_rewrites, assert_unchanged
from tests.helpers import assert_same, compiled, sample


def test_a_slice_moves_back_through_a_gemm_and_its_reshapes():
    assert_rewrites(
        ["prune_rows"],
        given="""
        x: f32[2, T, 4]; w: f32[4, 4]; bias: f32[4]
        y = reshape(add(matmul(reshape(x, shape=(2*T, 4)), w), bias), shape=(2, T, 4))
        z = subtract(y, reduce_max(y, axes=(2,), keepdim=True))
        return narrow(add(z, x), axis=1, start=T - 1, length=1)""",
        expect="""
        x: f32[2, T, 4]; w: f32[4, 4]; bias: f32[4]
        rows = reshape(reshape(x, shape=(2*T, 4)), shape=(2, T, 4))
        last = reshape(narrow(rows, axis=1, start=T - 1, length=1), shape=(2, 4))
        y = reshape(add(matmul(last, w), bias), shape=(2, 1, 4))
        z = subtract(y, reduce_max(y, axes=(2,), keepdim=True))
        return add(z, narrow(x, axis=1, start=T - 1, length=1))""",
        exact=False,
    )


def test_the_rows_of_a_transposed_operand_are_its_columns():
    assert_rewrites(
        ["prune_rows"],
        given="""
        x: f32[3, 4, 8]; w: f32[4, 5]
        y = reduce_sum(matmul(x, w, transpose_x=True), axes=(0,))
        return narrow(y, axis=0, start=3, length=2)""",
        expect="""
        x: f32[3, 4, 8]; w: f32[4, 5]
        y = matmul(narrow(x, axis=2, start=3, length=2), w, transpose_x=True)
        return reduce_sum(y, axes=(0,))""",
        exact=False,
    )


@pytest.mark.parametrize(
    "rest",
    [
        "return narrow(y, axis=0, start=0, length=1), y",
        "return narrow(y, axis=0, start=0, length=1), narrow(y, axis=0, start=1, length=1)",
        "return narrow(y, axis=0, start=1, length=7)",
        "return narrow(y, axis=0, start=0, length=2, step=2)",
        "return narrow(y, axis=1, start=0, length=1)",
        "return narrow(reshape(y, shape=(3, 16)), axis=0, start=0, length=1)",
        "return narrow(subtract(y, reduce_max(y, axes=(0,))), axis=0, start=0, length=1)",
    ],
)
def test_a_gemm_whose_other_rows_count_stays_whole(rest):
    assert_unchanged(["prune_rows"], f"x: f32[8, 4]; w: f32[4, 6]; y = matmul(x, w); {rest}")


def test_an_encoders_last_layer_takes_only_the_token_that_is_classified(native):
    layer, x = nn.TransformerEncoderLayer(32, 2, 256, 0.0, batch_first=True), sample(3, 40, 32)

    def first_token(x):
        return layer(x)[:, 0].tanh()

    with torch.no_grad():
        buffers = tw.explain(first_token, x, target="cpu").plans[-1].buffers.values()
        assert not any(x.shape[-1] == 256 and x.shape[0] in (120, 40) for x in buffers if x.shape)
        assert any(x.shape in ((3, 256), (3, 1, 256)) for x in buffers)
        assert_same(compiled(first_token)(x), first_token(x))
