"""`triweld doctor`. It has to work where things are broken, so it imports them only as it goes."""

from __future__ import annotations

import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from triweld.support.compat.versions import TESTED
from triweld.support.errors import PACKAGE_FOLDER, TriweldError
from triweld.support.formatting import counted
from triweld.support.version import VERSION

_TRIAL = "x: f32[33, 16]; w: f32[16, 24]; return softmax(matmul(x, w), axis=1)"


def doctor(given: Namespace) -> int:
    """Print what this machine has. The status is 1 if it lacks something that it needs."""
    is_sound = [_report(name, look) for name, look in _ESSENTIALS.items()]
    has_gpu = all(is_sound) and _module("torch").cuda.is_available()
    _report("CPU engine", _cpu_engine, "interpreted, which is slow")
    for name, look in _FOR_A_GPU.items():
        is_there = _report(name, look, "MISSING" if has_gpu else "missing (only a GPU needs it)")
        is_sound.append(is_there or not has_gpu)
    _report("Graphviz", _graphviz, "missing (only pictures of programs need it)")
    is_sound.append(_report("trial run", _trial_run, "FAILED"))
    return 0 if all(is_sound) else 1


def _report(name: str, look: Callable[[], str], verdict: str = "MISSING") -> bool:
    try:
        print(f"{name:15} {look()}")
    except Exception as error:
        cause = error.message if isinstance(error, TriweldError) else repr(error)
        print(f"{name:15} {verdict}: {cause}")
        return False
    return True


def _module(name: str) -> Any:
    return importlib.import_module(name)


def _version(name: str) -> str:
    version, oldest = _module(name).__version__, TESTED[name][0]
    if [*map(int, version.split(".")[:2])] < [*map(int, oldest.split("."))]:
        raise TriweldError(f"{version} is too old; install {name}>={oldest}")
    return str(version)


def _device() -> str:
    torch = _module("torch")
    if not torch.cuda.is_available():
        why = "torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA"
        return f"cpu ({why})"
    chip = torch.cuda.get_device_properties(index := torch.cuda.current_device())
    if refusal := _module("triweld.fusion.targets.gpu").refusal_of(torch.device("cuda", index)):
        raise TriweldError(refusal)
    details = f"sm_{chip.major}{chip.minor}, {chip.total_memory / 2**30:.0f} GiB"
    return f"cuda:{index} ({chip.name}, {details}, CUDA {torch.version.cuda})"


def _cpu_engine() -> str:
    compilers = _module("triweld.runtime.cpu.toolchain")
    if (toolchain := compilers.find_toolchain()) is None:
        how = _module("triweld.runtime.cpu.building").HOW_TO_INSTALL
        raise TriweldError(f"no C compiler was found; {how}")
    cpu = _module("triweld.fusion.targets.cpu").this_cpu()
    chip = f"{cpu.vector_bytes * 8}-bit vectors, {counted(cpu.multiprocessors, 'thread')}"
    chip += ", calibrated" * cpu.is_calibrated
    return f"native ({chip}; {toolchain.command[0]}, {toolchain.version})"


def _c_compiler() -> str:
    """The C compiler that Triton would build its launcher with."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if (found := next(filter(None, map(shutil.which, names)), None)) is None:
        raise TriweldError(f"no {' or '.join(names)} was found; install one, or name yours in CC")
    return found


def _python_headers() -> str:
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.is_file():
        raise TriweldError(f"there is no {header}; install Python's headers, as in python3-dev")
    return str(header)


def _graphviz() -> str:
    if not (importlib.util.find_spec("graphviz") and shutil.which("dot")):
        raise TriweldError("install the Python package graphviz, and Graphviz's program dot")
    return ".".join(map(str, _module("graphviz").version()))


def _trial_run() -> str:
    api = _module("triweld.api")
    if not api.SubGraphChecker(api.parse(_TRIAL)).check_result():
        raise TriweldError("a matmul and a softmax differ from eager")
    return "a compiled matmul and softmax agree with eager"


_ESSENTIALS: dict[str, Callable[[], str]] = {
    "Triweld": lambda: f"{VERSION} ({Path(PACKAGE_FOLDER)})",
    "Python": lambda: f"{platform.python_version()} ({sys.executable})",
    "torch": lambda: _version("torch"),
    "Triton": lambda: _version("triton"),
    "device": _device,
}
_FOR_A_GPU: dict[str, Callable[[], str]] = {
    "C compiler": _c_compiler,
    "Python headers": _python_headers,
    "ptxas": lambda: _module("triton").knobs.nvidia.ptxas.path,
}
