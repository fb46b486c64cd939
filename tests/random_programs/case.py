"""A random program with its calls and options. Its `repr` is all that it takes to run it again."""

import dataclasses
import math
import random
import zlib
from typing import NamedTuple

import torch

import triweld as tw
from tests.helpers import small_chip
from tests.random_programs import vocabulary
from triweld.fusion.targets.cpu import this_cpu
from triweld.fusion.targets.gpu import GPUS
from triweld.runtime.loader import execute

LAYOUTS = ("dense", "reversed", "shuffled", "offset", "rows apart", "stepped", "expanded")
# The small chips make toy sizes fill them, and the slow ones make toy tensors worth a launch.
CHIPS = GPUS | {
    "tiny": small_chip(),
    "tiny sm_80": small_chip(80),
    "small": dataclasses.replace(GPUS["sm_90"], multiprocessors=8, shared_bytes=48 << 10),
    "slow memory": dataclasses.replace(GPUS["sm_90"], multiprocessors=4, bandwidth=1e7),
    "slow lanes": dataclasses.replace(GPUS["sm_80"], multiprocessors=16, scalar_rate=1e7),
}
# What stands for each on the native engine, which also has to run a GPU's plan.
CPUS = dict.fromkeys(CHIPS, "cpu") | {
    "tiny": CHIPS["tiny"],
    "sm_80": CHIPS["sm_80"],
    "small": dataclasses.replace(this_cpu(), multiprocessors=16, l1_bytes=1024),
    "slow memory": dataclasses.replace(this_cpu(), multiprocessors=4, bandwidth=1e7),
    "slow lanes": dataclasses.replace(this_cpu(), multiprocessors=2, scalar_rate=1e7),
}


class Input(NamedTuple):
    """`values` is "normal", "special", "coarse" (with many ties) or a scale for normal ones."""

    name: str
    dtype: str
    shape: tuple
    layouts: tuple = ("dense", "dense")  # in the first call and in the second
    values: str | float = "normal"
    const: bool = False

    def tensor(self, call, sizes, device="cpu"):
        shape = [sizes.get(size, size) for size in self.shape]
        seed = zlib.crc32(f"{self.name}{shape}{0 if self.const else call}".encode())
        data = _values(shape, vocabulary.CONSTANTS[self.dtype], self.values, seed)
        return _laid_out(data.to(device), self.layouts[call], random.Random(seed))


@dataclasses.dataclass(frozen=True)
class Case:
    frontend: str  # "builder" or "torch"
    inputs: tuple
    lines: tuple
    outputs: tuple
    writes: tuple = ()  # (input, value), done after all the lines
    gradients: tuple = ()  # of the first output, by these inputs; the last input is its upstream
    calls: tuple = ({},)  # the symbolic sizes of each
    options: dict = dataclasses.field(default_factory=dict)
    chip: str = "sm_90"
    form: int = 0  # each matmul takes this of its candidates, where 0 is the best
    flags: tuple = ()  # "tf32", "deterministic", "dynamic", "wide"

    def __repr__(self):
        def spelt(item):
            is_long = isinstance(item, tuple) and len(repr(item)) > 80
            return (
                "(\n" + "".join(f"        {x!r},\n" for x in item) + "    )"
                if is_long
                else repr(item)
            )

        return "Case(\n" + "".join(f"    {k}={spelt(x)},\n" for k, x in vars(self).items()) + ")"

    def arguments(self, call, device="cpu"):
        tensors = [each.tensor(call, self.calls[call], device) for each in self.inputs]
        return [x.requires_grad_(i.name in self.gradients) for i, x in zip(self.inputs, tensors)]

    def function(self):
        """The program for torch. Its gradients are the caller's to take."""
        lines, outputs = list(self.lines), self.outputs
        if self.writes:  # in a builder's program, nothing sees a write
            names = dict.fromkeys([*outputs, *(new for _, new in self.writes)])
            lines += [f"{name}_before = clone({name})" for name in names]
            lines += [f"{target}.copy_({new}_before)" for target, new in self.writes]
            outputs = [f"{name}_before" for name in outputs]
        return self._defined(lines, outputs, vocabulary.for_torch())

    def compiled(self, **how):
        torch.compiler.reset()
        dynamic = bool(self.calls[0]) and ("dynamic" in self.flags or None)
        return torch.compile(self.function(), dynamic=dynamic, fullgraph=True, **how)

    def program(self):
        b = tw.NetBuilder("random")
        inputs = {
            each.name: b.create_input(each.dtype, each.shape, each.name, each.const)
            for each in self.inputs
        }
        results = [*self.outputs, *(new for _, new in self.writes)]
        values = self._defined(self.lines, results, vocabulary.for_builder(b))(*inputs.values())
        outputs = values[: len(self.outputs)]
        if self.writes:
            outputs = list(map(b.identity, outputs))
        if self.gradients:
            by = [inputs[name] for name in self.gradients]
            outputs += b.grad(outputs[0], by, inputs[self.inputs[-1].name])
        for (target, _), new in zip(self.writes, values[len(self.outputs) :]):
            b.apply(tw.ops.write, inputs[target], new)
        return b.build(outputs)

    def _defined(self, lines, results, namespace):
        head = f"def program({', '.join(each.name for each in self.inputs)}):"
        source = "\n    ".join([head, *lines, f"return [{', '.join(results)}]\n"])
        execute(source, namespace)
        del namespace["__name__"]  # or Dynamo would try to import a module of that name
        return namespace["program"]


def _values(shape, dtype, kind, seed):
    generator = torch.Generator().manual_seed(seed)
    data = torch.randn(shape, generator=generator, dtype=torch.float64)
    if dtype == torch.bool:
        return data > -0.3
    if dtype.is_floating_point:
        data = data * kind if isinstance(kind, float) else data
        data = (data * 2).round() / 2 if kind == "coarse" else data
        specials = [math.nan, math.inf, -math.inf, 0.0, -0.0, torch.finfo(dtype).tiny / 4, 1e4, -90]
    else:
        data = (data * (2 if kind == "coarse" else 40)).long()
        specials = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1]
    data = data.to(dtype)
    if kind == "special" and data.numel():
        places = torch.randint(data.numel(), (min(data.numel() // 8 + 1, 6),), generator=generator)
        picks = torch.randint(len(specials), places.shape, generator=generator)
        data.view(-1)[places] = torch.tensor(specials, dtype=dtype)[picks]
    return data


def _laid_out(data, layout, rng):
    """What lies between and around the elements is poison, should a kernel read it."""
    if layout == "dense" or not data.ndim:
        return data
    if layout == "expanded":
        axis = rng.randrange(data.ndim)
        return data.narrow(axis, 0, min(data.shape[axis], 1)).expand(data.shape)
    order = {"reversed": range(data.ndim), "shuffled": rng.sample(range(data.ndim), data.ndim)}
    strides, step = [0] * data.ndim, 2 if layout == "stepped" else 1
    for axis in order.get(layout, reversed(range(data.ndim))):
        strides[axis] = step
        step = step * max(data.shape[axis], 1) + (layout == "rows apart") * rng.choice([1, 8])
    offset = rng.choice([1, 8]) * (layout == "offset")
    storage = data.new_full((offset + step,), math.nan if data.is_floating_point() else 1)
    return storage.as_strided(data.shape, strides, offset).copy_(data)
