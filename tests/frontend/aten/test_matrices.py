"""Small factorisations and solvers, on the inputs that tests/opinfo lacks."""

import itertools
import math

import pytest
import torch
from torch import linalg

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample

FLAGS = False, True


def regular(*shape, dtype=torch.float32):
    """Well-conditioned matrices, each with its large entries in other rows."""
    *batch, n = shape
    order = torch.rand(*batch, n).argsort()
    return sample(*shape, n, dtype=dtype) + 8 * torch.eye(n, dtype=dtype)[order].to(DEVICE)


@pytest.mark.parametrize("dynamic", FLAGS)
@pytest.mark.sampled(1)
def test_a_batch_of_inverses_and_solutions_needs_no_fallback(dynamic, native):
    def function(a, b):
        return linalg.inv_ex(a), linalg.solve_ex(a, b), linalg.lu(a[:, :2])

    a, b = regular(37, 3), sample(37, 3)
    for x in (a, b) if dynamic else ():
        torch._dynamo.mark_dynamic(x, 0)
    assert_same(compiled(function, dynamic=None)(a, b), function(a, b))


@pytest.mark.parametrize(("left", "flag"), list(itertools.product(FLAGS, FLAGS)))
@pytest.mark.sampled(1)
def test_solvers_take_either_side_and_broadcast(left, flag, native):
    def function(a, b, lu, pivots):
        return (
            linalg.solve_ex(a, b, left=left).result,
            linalg.lu_solve(lu, pivots, b, left=left, adjoint=flag),
            linalg.solve_triangular(lu, b, upper=flag, left=left, unitriangular=not flag),
            torch.cholesky_solve(b if left else b.mT, lu, flag),
        )

    a, b = regular(5, 3, dtype=torch.float64), sample(2, 1, 3, 2, dtype=torch.float64)
    args = a, b if left else b.mT, *linalg.lu_factor(a)
    assert_same(compiled(function)(*args), function(*args))


def test_a_failure_is_numbered_as_by_lapack(native):
    def function(a):
        return linalg.lu_factor_ex(a), linalg.det(a), linalg.slogdet(a), linalg.cholesky_ex(a)

    rows = [[0, 1, 0, 3], [1, 2, 2, 4], [0, 0, 0, 0], [4, 2, 2, -1], [4, 0, 2, math.nan]]
    a = torch.tensor(rows, device=DEVICE).view(-1, 2, 2)
    assert_same(compiled(function)(a), function(a))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="tracing drops its check")
def test_a_singular_matrix_still_raises(native):
    with pytest.raises(linalg.LinAlgError, match="Batch element 1"):
        compiled(linalg.inv, fallback="allow")(regular(2, 2) * torch.tensor([[[1]], [[0]]]))


@pytest.mark.parametrize("is_contiguous", [True, False])
def test_a_determinants_gradient_gets_the_factors_that_it_expects(is_contiguous, native):
    def function(a):
        return linalg.slogdet(a).logabsdet

    a = (regular(5, 2) if is_contiguous else regular(5, 2).mT).requires_grad_()
    assert_same(*(torch.autograd.grad(f(a).sum(), a) for f in (compiled(function), function)))


def test_larger_matrices_are_left_to_lapack():
    a = torch.empty(100, 6, 6, device="meta")
    assert tw.explain(linalg.det, a, target="sm_90").fallbacks
