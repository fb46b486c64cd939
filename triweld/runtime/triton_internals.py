"""The private parts of Triton that compiling and launching need, in one place."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from triweld.runtime.interpreter import LOCK

DESCRIPTOR = "tensordesc"


class _Source(triton.compiler.ASTSource):
    """Only the front end looks at `triton.language`, so the rest compiles outside the lock."""

    def hash(self) -> str:
        with LOCK:
            return super().hash()

    def make_ir(self, *arguments: Any) -> Any:
        with LOCK:
            return super().make_ir(*arguments)


def compiler_environment() -> list[tuple[str, str]]:
    """The environment variables that change what Triton compiles."""
    return sorted(get_cache_invalidating_env_vars().items())


def cuobjdump() -> str:
    return triton.knobs.nvidia.cuobjdump.path


def compile_kernel(
    function: Any,
    parameters: Sequence[tuple[str, int]],
    constants: Mapping[str, int],
    options: Mapping[str, Any],
    capability: int,
) -> tuple[bytes, str, dict[str, Any]]:
    """The cubin, its PTX and its metadata. Each parameter is a type and a known divisor."""
    types = [type for type, _ in parameters] + ["constexpr"] * len(constants)
    hints = {(k,): [["tt.divisibility", n]] for k, (_, n) in enumerate(parameters) if n > 1}
    source = _Source(function, dict(zip(function.arg_names, types, strict=True)), constants, hints)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), dict(options))
    metadata = compiled.metadata._asdict() | {"packed": compiled.packed_metadata}
    return (
        compiled.asm["cubin"],
        compiled.asm["ptx"],
        json.loads(json.dumps(metadata, default=vars)),
    )


def launcher(types: Sequence[str], metadata: Mapping[str, Any]) -> Callable[..., None]:
    """Triton's launcher, made to take descriptors already encoded and no constants."""
    flat: list[str] = []
    for type in types:
        rank = type.count(",") + 1
        flat += ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank] if DESCRIPTOR in type else [type]
    source = SimpleNamespace(signature=dict(enumerate(flat)), constants={})
    described = SimpleNamespace(**{**metadata, "tensordesc_meta": None})
    return triton.runtime.driver.active.launcher_cls(source, described)


def bind(
    run: Callable[..., None], cubin: bytes, metadata: Mapping[str, Any], device_index: int
) -> Callable[..., None]:
    """Load a cubin, for good, and give the function that launches it."""
    load = triton.runtime.driver.active.utils.load_binary
    function = load(metadata["name"], cubin, metadata["shared"], device_index)[1]
    packed = tuple(metadata["packed"])

    def launch(programs: int, stream: int, *arguments: Any) -> None:
        run(programs, 1, 1, stream, function, packed, None, None, None, *arguments)

    return launch


def encode_descriptor(
    metadata: Mapping[str, Any],
    number: int,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
) -> Sequence[Any]:
    """The launcher's arguments for a kernel's descriptor of that number."""
    descriptor = SimpleNamespace(
        base=SimpleNamespace(data_ptr=lambda: address),
        shape=shape,
        strides=strides,
        padding="zero",
        round_f32_to_tf32=False,
    )
    encode = nvidia.make_tensordesc_arg
    unused = [None] * (encode.__code__.co_argcount - 2)  # Triton 3.8 has a third parameter
    return encode(descriptor, metadata["tensordesc_meta"][number], *unused)


def stream_getter() -> Callable[[int], int]:
    """From a device's index to the handle of torch's current stream on it."""
    return triton.runtime.driver.active.get_current_stream
