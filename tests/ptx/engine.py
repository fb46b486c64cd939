"""An engine that runs CPU tensors through the PTX that a GPU would be given."""

import contextlib
import functools
from dataclasses import dataclass
from unittest import mock

import torch

import triweld as tw
from tests.ptx.kernel import Kernel
from tests.ptx.memory import UNSET, require
from tests.ptx.threads import FailedAssertion
from tests.ptx.tma import TensorMap
from triweld.compiler import engines
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.target import Target
from triweld.runtime.cuda.binary import compile_all
from triweld.runtime.host import DirectHost
from triweld.runtime.loader import host_function
from triweld.support.tensors import span_of

_kernel = functools.lru_cache(256)(Kernel)


@dataclass(frozen=True)
class Simulator:
    """It meets `Engine`, and is the chip that a variant compiles for."""

    target: Target

    def adapted(self, specialisation):
        return specialisation

    def chip_for(self, target):
        return self

    def is_capturing(self):
        return True  # so nothing is timed

    def load(self, plan):
        binaries = compile_all(plan.kernels, plan.binaries)
        names = {
            "descriptors": list(map(_encoders, binaries)),
            "empty": _unset,
            "temporary": _unset,
        }

        def run(arguments, sizes, device):
            launchers = [_launcher(plan, x, binaries[x.kernel], sizes) for x in plan.launches]
            host = host_function(plan, DirectHost(plan).source, device, launch=launchers, **names)
            return host(arguments, sizes, device, 0, ())

        return lambda: run


@contextlib.contextmanager
def simulating(target="sm_90"):
    """Inside, CPU tensors get the kernels of `target`, or those of a GPU that the options name."""
    engine = Simulator(find_target(target))
    with mock.patch.object(engines, "cpu_engine", lambda wish, gpu_tiles: engine):
        yield


def _launcher(plan, launch, binary, sizes):
    def run(programs, stream, *arguments):
        if programs == 0:  # Triton's launcher skips these too
            return
        spans = []
        for buffer, address in zip(map(plan.buffers.get, launch.tensors), arguments):
            if not buffer.is_number:
                layout = (plan.evaluate(x, sizes) for x in (buffer.shape, buffer.strides))
                spans.append((address, address + span_of(*layout) * buffer.dtype.itemsize))
        excess = binary.excess_over(find_target(plan.target))
        require(excess is None, f"{plan.kernels[launch.kernel].name} {excess}")
        try:
            _kernel(binary.ptx, binary.shared_bytes).launch(programs, arguments, spans)
        except FailedAssertion as failed:
            raise tw.TriweldError(str(failed)) from None
        except Exception as error:
            error.add_note(plan.kernels[launch.kernel].module)
            raise

    return run


def _encoders(binary):
    def encode(layout, address, shape, strides):
        box, swizzle_bytes = tuple(layout["block_size"]), 16 << layout["swizzle"]
        tensor_map = TensorMap(address, shape, strides, box, layout["elem_size"], swizzle_bytes)
        return tensor_map, *shape, *strides

    return [functools.partial(encode, x) for x in binary.metadata.get("tensordesc_meta") or ()]


def _unset(shape, strides, dtype):
    """So that an element which no thread writes is not right by chance."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    tensor.untyped_storage().fill_(UNSET)
    return tensor
