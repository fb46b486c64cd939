"""Eager, with the errors that docs/numerics.md allows a kernel."""

import itertools
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.random_programs.dataflow import PRODUCTS, name_of

# In units of the last place. A 16-bit op computes in fp32, and so errs only by its last rounding.
NOISE = {torch.float64: 16, torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}
ON_TENSOR_CORES = {*PRODUCTS, "convolution", "convolution_backward"}
ROUNDED_ONCE = {"add", "sub", "rsub", "mul"}  # but a backward may be spelt in any way
EXACT = set(
    """
    _to_copy _unsafe_view abs amax amin cat clamp clone constant_pad_nd copy embedding empty_like
    fill flip floor full_like gather index index_copy index_select masked_fill max maximum minimum
    neg new_empty new_empty_strided new_full new_zeros ones_like relu repeat roll round scatter
    sign slice_scatter sort stack tril triu where zero zeros_like
    """.split()
)


class Noise(TorchDispatchMode):
    """Each inexact op gives what float64 makes of slightly changed operands, slightly changed."""

    def __init__(self, seed, strength, coarse, merged, first_gaps, tf32=False):
        """`coarse` has the dtypes of attention's products for each of its ops, by their numbers.

        The `merged` sums of matmuls are rounded once. The runs of one program share `first_gaps`.
        With `tf32`, a product's fp32 operands are rounded to 10 bits, as for a tensor core.
        """
        super().__init__()
        self._first_gaps, self._comparisons = first_gaps, itertools.count()
        self.strength, self.coarse, self.merged, self._unrounded = strength, coarse, merged, {}
        self.generator, self.least = torch.Generator().manual_seed(seed), 0
        self.is_in_backward, self._numbers, self.tf32 = False, itertools.count(), tf32

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name, number = kwargs or {}, name_of(op), next(self._numbers)
        self.least = max(map(_noise_of, self.coarse.get(number, ())), default=0)
        if self.tf32 and name in ON_TENSOR_CORES and args[1].dtype == torch.float32:
            args = [_as_tf32(x) if _is_float(x) else x for x in args]
            self.least = max(self.least, _noise_of(torch.float16))  # it has as many digits
        is_exact = name in EXACT or (name in ROUNDED_ONCE and not self.is_in_backward)
        is_assignment = name == "index_put" and not any(args[3:4])
        if number in self.merged and not kwargs and all(map(self._is_a_product, args)):
            total = sum(map(self._before_rounding, args))
            return self._rounded(op(*args), total, is_product=True)
        if name in ("eq", "ne") and _is_float(args[0]):
            return self._equality(op, *args)
        if op.is_view or is_exact or is_assignment:
            return op(*args, **kwargs)
        wide_args, wide_kwargs = tree_map(self._widened, (args, kwargs))
        results = op(*args, **kwargs)
        if any(map(_is_float, tree_leaves(results))):
            precise = op(*wide_args, **wide_kwargs)
            for result, value in zip(tree_leaves(results), tree_leaves(precise)):
                if _is_float(result) and 0 not in result.stride():
                    slack = self._slack(name, args, value, result.dtype)
                    value = self._shaken(value, result.dtype) + slack * self._unit(value)
                    if name == "_softmax_backward_data" and value.numel():
                        value += self._error_of_a_row_sum(*args[:3])
                    self._rounded(result, value, name in PRODUCTS)
        return results

    def _rounded(self, result, value, is_product):
        """A product's digits are kept by its storage, so that any view of it finds them."""
        if is_product and self.merged:
            storage = result.untyped_storage()
            digits = value.new_zeros(storage.nbytes() // result.itemsize)
            _laid_out_like(result, digits).copy_(value)
            self._unrounded[storage] = digits
        return result.copy_(value)

    def _is_a_product(self, x):
        return _is_float(x) and x.untyped_storage() in self._unrounded

    def _before_rounding(self, x):
        digits = _laid_out_like(x, self._unrounded[x.untyped_storage()])
        return torch.where(digits.to(x.dtype) == x, digits, x)  # it may have been overwritten

    def _slack(self, name, args, value, dtype):
        """The error that changing operands and result by a fraction does not show."""
        # A formula may cancel inside, as 1 + erf(x) does, and a long sum's roundings add up.
        terms = max((x.numel() for x in args if _is_float(x)), default=1) / max(value.numel(), 1)
        unit = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        # For fp64 there is no finer run to show eager's own error, so that gets the worst case.
        growth = (
            max(terms, _length_of_a_sum(name, args)) if dtype == torch.float64 else math.sqrt(terms)
        )
        slack = unit * (1 + value.abs().nan_to_num(0, 0) * growth)
        return slack + self.least * (name == "sum" and self.is_in_backward)

    def _error_of_a_row_sum(self, gradient, weights, axis):
        """Attention takes it from the forward's rounded result. Its terms are typical gradients."""
        sizes = gradient.double().abs().nan_to_num(0, 0).mean(axis, keepdim=True)
        return self.least * weights * sizes.clamp(min=sizes.median()) * self._unit(sizes)

    def _equality(self, op, a, b):
        """Noise would seldom land on a tie, so one that it has passed over counts."""
        gap = a.double() - torch.as_tensor(b, dtype=torch.float64)
        first = self._first_gaps.setdefault(next(self._comparisons), gap)
        return op(a, b) ^ (gap * first < 0)

    def _widened(self, x):
        if isinstance(x, torch.dtype) and x.is_floating_point:
            return torch.float64
        if isinstance(x, torch.Tensor):
            return self._shaken(x, x.dtype) if x.is_floating_point() else x.clone()
        return x

    def _shaken(self, x, dtype):
        return x.double() * (1 + max(_noise_of(dtype), self.least) * self._unit(x))

    def _unit(self, like):
        unit = torch.empty_like(like, dtype=torch.float64)
        return unit.uniform_(-1, 1, generator=self.generator) * self.strength


def _as_tf32(x):
    return torch.where(x.isnan(), x, ((x.view(torch.int32) + 4096) & -8192).view(x.dtype))


def _length_of_a_sum(name, args):
    """For the ops whose result is about as large as their operands."""
    if name in ("cumsum", "cumprod") and args[0].ndim:
        return args[0].shape[args[1]]
    return args[0].shape[-1] if name in PRODUCTS else 1


def _laid_out_like(x, storage):
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def _noise_of(dtype):
    return NOISE[dtype] * torch.finfo(dtype).eps


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()
