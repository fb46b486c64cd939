"""The ways to serve a whole model whose weights do not change. None of them trains."""

import contextlib
import copy
import importlib.util
import io
import tempfile
from collections.abc import Callable

import torch
from torch import Tensor

import triweld as tw
from benchmarks.workloads.gpu import Workload

Function = Callable[..., Tensor]
_OPTIONS = {"freezing": True}


def triweld(workload: Workload) -> Function | None:
    if workload.train:
        return None
    return torch.compile(workload.function, backend=tw.backend, dynamic=False, options=_OPTIONS)


def program(workload: Workload) -> Function | None:
    """The model captured once, as for ONNX Runtime. Its calls pass none of Dynamo's guards."""
    if workload.train:
        return None
    return tw.compile(tw.capture(workload.function, *workload.inputs), **_OPTIONS)


def inductor(workload: Workload) -> Function | None:
    """Dynamo has to see the setting as it traces. It marks the weights, so it gets a copy."""
    if workload.train:
        return None
    compiled = torch.compile(copy.deepcopy(workload.function), dynamic=False, options=_OPTIONS)
    first_call = [torch._inductor.config.patch(_OPTIONS)(compiled)]
    return lambda *inputs: (first_call.pop() if first_call else compiled)(*inputs)


def onnx_runtime(workload: Workload) -> Function | None:
    """None unless onnxruntime and onnxscript are installed."""
    if workload.train or not all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
        return None
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(workload.function, tuple(workload.inputs), file := f"{folder}/model.onnx")
        session = runtime.InferenceSession(file, options)
    names = [x.name for x in session.get_inputs()]

    def run(*inputs: Tensor) -> Tensor:
        arrays = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, arrays)[0])

    return run
