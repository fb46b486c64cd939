"""A GPU for tests. Triton's real launcher calls the stub driver, which interprets the kernel.

All that the kernel learns comes from the bytes that reach the driver, so right values show that the
grid, the addresses, the descriptors and the sizes all arrived.
"""

import ctypes
import weakref
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks import stub_driver
from triweld.runtime.binary import parameters_of
from triweld.runtime.checking import checked
from triweld.runtime.interpreter import InterpretedKernel
from triweld.runtime.loader import load_kernel

UNKNOWN_LENGTH = 1 << 28
WORDS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64}
LISTENER = ctypes.CFUNCTYPE(
    None, *[ctypes.c_uint] * 3, *[ctypes.c_void_p] * 2, ctypes.POINTER(ctypes.c_void_p)
)


class Launched(NamedTuple):
    launch: object
    programs: int
    threads: int
    shared_bytes: int
    stream: int
    words: list  # an address or a number for each parameter; for a descriptor, its layout too


def at_address(address, dtype, count=UNKNOWN_LENGTH):
    """A tensor that owns nothing."""
    raw = (ctypes.c_char * (count * dtype.itemsize)).from_address(address or 16)
    return torch.frombuffer(raw, dtype=dtype)


class EmulatedGpu(stub_driver.StubGpu):
    def __init__(self):
        super().__init__()
        self.launched, self.failures, self.allocations = [], [], 0
        self.captures = self.replays = 0
        self.runs_kernels = True
        self._functions, self._lengths, self._free = {}, {}, defaultdict(list)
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
        count = max(1 + sum((n - 1) * step for n, step in zip(shape, strides)), 1)
        free = self._free[count, dtype]
        is_scratch = self._recording is not None
        block = free.pop() if free and not is_scratch else torch.empty(count, dtype=dtype)
        self._lengths[block.data_ptr()] = count
        tensor = at_address(block.data_ptr(), dtype, count)
        weakref.finalize(
            tensor.untyped_storage(), (self._scratch if is_scratch else free).append, block
        )
        return tensor.as_strided(shape, strides).detach()

    def is_capturing(self):
        return self._recording is not None

    def capture(self, work):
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

    def _bind(self, launch, binary, run):
        bound = super()._bind(launch, binary, run)
        number = ctypes.c_size_t.in_dll(stub_driver.library(), "functions_loaded").value
        self._functions[number] = launch
        return bound

    def _on_launch(self, programs, threads, shared_bytes, stream, function, parameters):
        launch, pointers = self._functions[function], map(parameters.__getitem__, range(4096))

        def read(type):
            return WORDS.get(type, ctypes.c_uint64).from_address(next(pointers)).value

        words = []
        for type, divisor in parameters_of(launch):
            words.append(read(type))
            if words[-1] % divisor:
                self.failures.append(f"{launch.name} assumes that {divisor} divides {words[-1]}")
            if type.startswith("tensordesc"):
                axes = range(type.count(",") + 1)
                words[-1] = words[-1], [read("i32") for _ in axes], [read("i64") for _ in axes]
        launched = Launched(launch, programs, threads, shared_bytes, stream or 0, words)
        if self._recording is None:
            self.launched.append(launched)
            self._interpret(launched)
        else:
            self._recording.append(lambda: self._interpret(launched))

    def _tensor(self, address, dtype):
        return at_address(address, dtype, self._lengths.get(address, UNKNOWN_LENGTH))

    def _interpret(self, launched):
        if not self.runs_kernels:
            return
        launch, words = launched.launch, iter(launched.words)
        arguments = [
            next(words) if x.weak else self._tensor(next(words), x.dtype) for x in launch.tensors
        ]
        for (tensor, _, _, box), (address, *layout) in zip(launch.kernel.descriptors, words):
            arguments.append(
                TensorDescriptor(self._tensor(address, tensor.dtype), *layout, list(box))
            )
        kernel = InterpretedKernel(load_kernel(launch.source, launch.name))
        try:
            with checked(False):
                kernel[(launched.programs,)](*arguments, *words, **launch.kernel.blocks)
        except Exception as error:  # it cannot pass through the driver
            self.failures.append(error)


class _RecordingTorch(TorchDispatchMode):
    """Library calls and copies, recorded by address as a graph would."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.is_view or "empty" in op.__name__:
            return result

        def borrowed(x):
            return at_address(x.data_ptr(), x.dtype).as_strided(x.shape, x.stride())

        given = tree_map_only(torch.Tensor, borrowed, (args, kwargs or {}))
        kept = [] if op._schema.is_mutable else tree_leaves(result)

        def step():
            for old, new in zip(kept, tree_leaves(op(*given[0], **given[1]))):
                old.copy_(new)

        self.gpu._recording.append(step)
        return result
