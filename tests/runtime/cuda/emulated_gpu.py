"""A GPU for tests. The real launcher calls the stub driver, which interprets the kernel.

All that the kernel learns comes from the bytes that reach the driver, so right values show that the
grid, the addresses, the descriptors and the sizes all arrived.
"""

import ctypes
import itertools
import json
import threading
import weakref
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.harness import stub_driver
from triweld.codegen_triton.host.launch import _FP8, _POINTEES
from triweld.runtime.interpreter.checking import checked
from triweld.runtime.interpreter.kernel import InterpretedKernel
from triweld.runtime.loader import load_kernel
from triweld.support.tensors import span_of

DTYPES = {name: dtype for dtype, name in (_POINTEES | _FP8).items()}
WORDS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64}
LISTENER = ctypes.CFUNCTYPE(
    None, *[ctypes.c_uint] * 3, *[ctypes.c_void_p] * 2, ctypes.POINTER(ctypes.c_void_p)
)


class Launched(NamedTuple):
    kernel: object
    programs: int
    threads: int
    shared_bytes: int
    stream: int
    words: list  # an address or a number for each parameter; for a descriptor, its layout too
    maps: list  # the bytes of each descriptor
    bytes_from: dict  # each address to the end of its storage


def at_address(address, dtype, count):
    """A tensor that owns nothing."""
    raw = (ctypes.c_char * (max(count, 1) * dtype.itemsize)).from_address(address or 16)
    return torch.frombuffer(raw, dtype=dtype)


class EmulatedGpu(stub_driver.StubGpu):
    def __init__(self):
        super().__init__()
        self.launched, self.failures, self.allocations = [], [], 0
        self.captures = self.replays = 0
        self.runs_kernels = True
        self._kernels, self._free, self._thread = {}, defaultdict(list), threading.local()
        self._recording, self._scratch = None, []
        self._listener = LISTENER(self._on_launch)
        slot = ctypes.c_void_p.in_dll(stub_driver.library(), "on_launch")
        slot.value = ctypes.cast(self._listener, ctypes.c_void_p).value

    def unplug(self):
        ctypes.c_void_p.in_dll(stub_driver.library(), "on_launch").value = None

    def empty(self, shape, strides, dtype):
        """Like torch's CUDA allocator, it hands out freed blocks again, a graph's scratch aside."""
        super().empty(shape, strides, dtype)  # it checks the arguments
        self.allocations += 1
        count = max(span_of(shape, strides), 1)
        free = self._free[count, dtype]
        is_scratch = self._recording is not None
        block = free.pop() if free and not is_scratch else torch.empty(count, dtype=dtype)
        if is_scratch:
            block.zero_()  # a CPU's library calls do run in a capture, and may take it as indices
        tensor = at_address(block.data_ptr(), dtype, count)
        weakref.finalize(
            tensor.untyped_storage(), (self._scratch if is_scratch else free).append, block
        )
        return tensor.as_strided(shape, strides).detach()

    def is_capturing(self):
        return self._recording is not None

    def capture(self, work, draws):
        self.captures += 1
        self._recording = steps = []
        with _RecordingTorch(self):
            work()
        self._recording = None

        def replay():
            self.replays += 1
            for step in steps:
                step()

        return replay

    def load(self, plan):
        run = super().load(plan)

        def watched(*call):
            with _NotingAddresses() as self._thread.noted:
                return run(*call)

        return watched

    def _function(self, kernel, binary):
        self._kernels[function := super()._function(kernel, binary)] = kernel
        return function

    def _on_launch(self, programs, threads, shared_bytes, stream, function, parameters):
        kernel, pointers = self._kernels[function], map(parameters.__getitem__, range(4096))

        def read(type):
            return WORDS.get(type, ctypes.c_uint64).from_address(next(pointers)).value

        words, maps = [], []
        for type, divisor, _ in kernel.parameters:
            if type.startswith("tensordesc"):
                maps.append(ctypes.string_at(place := next(pointers), 128))
                pointers = itertools.chain([place], pointers)
            words.append(read(type))
            if words[-1] % divisor:
                self.failures.append(f"{kernel.name} assumes that {divisor} divides {words[-1]}")
            if type.startswith("tensordesc"):
                axes = range(type.count(",") + 1)
                words[-1] = words[-1], [read("i32") for _ in axes], [read("i64") for _ in axes]
        if read("i64") or read("i64"):
            self.failures.append(f"{kernel.name} is given scratch memory")
        bytes_from = dict(self._thread.noted.bytes_from)
        launched = Launched(
            kernel, programs, threads, shared_bytes, stream or 0, words, maps, bytes_from
        )
        if self._recording is None:
            self.launched.append(launched)
            self._interpret(launched)
        else:
            self._recording.append(lambda: self._interpret(launched))

    def _interpret(self, launched):
        if not self.runs_kernels:
            return
        source = launched.kernel

        def tensor(address, type):
            dtype = DTYPES[type]
            # A buffer in the arena begins within a tensor.
            end = max(start + n for start, n in launched.bytes_from.items() if start <= address)
            return at_address(address, dtype, (end - address) // dtype.itemsize)

        def argument(type, word):
            if type.startswith("tensordesc"):
                element, box = type.removeprefix("tensordesc<")[:-1].split("[")
                return TensorDescriptor(tensor(word[0], element), *word[1:], json.loads(f"[{box}"))
            return tensor(word, type[1:]) if type.startswith("*") else word

        kernel = InterpretedKernel(load_kernel(source.module, source.name))
        try:
            arguments = map(argument, (x.type for x in source.parameters), launched.words)
            with checked(False):
                kernel[(launched.programs,)](*arguments, **source.blocks)
        except Exception as error:  # it cannot pass through the driver
            self.failures.append(error)


class _NotingAddresses(TorchFunctionMode):
    """The driver gets bare addresses, but the interpreter has to know where each memory ends."""

    def __init__(self):
        super().__init__()
        self.bytes_from = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.data_ptr:
            (x,) = args
            end = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
            self.bytes_from[x.data_ptr()] = end
        return function(*args, **kwargs or {})


class _RecordingTorch(TorchDispatchMode):
    """Library calls and copies, recorded by address as a graph would."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.is_view or "empty" in op.__name__:
            self.gpu._scratch += [] if op.is_view else [result]  # a graph keeps its memory
            return result

        def borrowed(x):
            count = span_of(x.shape, x.stride())
            return at_address(x.data_ptr(), x.dtype, count).as_strided(x.shape, x.stride())

        given = tree_map_only(torch.Tensor, borrowed, (args, kwargs or {}))
        kept = [] if op._schema.is_mutable else tree_leaves(result)

        def step():
            for old, new in zip(kept, tree_leaves(op(*given[0], **given[1]))):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)

        self.gpu._recording.append(step)
        return result
