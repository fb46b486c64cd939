"""The simulator notices what a GPU would."""

import pytest
import torch

from tests.ptx.kernel import Kernel
from tests.ptx.memory import Fault
from tests.ptx.tma import TensorMap

TEMPLATE = """
.visible .entry kernel(.param .u64 out)
.reqntid 32
{{
    .local .align 4 .b8 depot[8];
    .reg .pred %p<2>;
    .reg .b32 %r<4>;
    .reg .b64 %rd<4>;
    ld.param.b64 %rd0, [out];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd1, %r0, 4, %rd0;
    {}
    ret;
}}
"""


def run(code):
    """`%rd1` points to the thread's own element of the result."""
    out = torch.zeros(32, dtype=torch.int32)
    span = out.data_ptr(), out.data_ptr() + out.nbytes
    Kernel(TEMPLATE.format(code), shared_bytes=64).launch(1, [out.data_ptr()], [span])
    return out.tolist()


def test_threads_that_branch_apart_meet_again_at_a_barrier():
    code = """
        setp.eq.u32 %p0, %r0, 5;
        @%p0 bra late;
    back:
        bar.sync 0;
        ld.shared.b32 %r1, [0];
        st.global.b32 [%rd1], %r1;
        ret;
    late:
        st.shared.b32 [0], %r0;
        bra back;
    """
    assert run(code) == [5] * 32


def test_each_thread_has_its_own_local_memory():
    code = "st.local.b32 [depot+4], %r0; ld.local.b32 %r1, [depot+4]; st.global.b32 [%rd1], %r1;"
    assert run(code) == list(range(32))


@pytest.mark.parametrize(
    ("rounding", "bits"), [("rn", 0x3F800001), ("rz", 0x3F800000), ("rp", 0x3F800001)]
)
def test_a_sum_is_rounded_as_it_asks(rounding, bits):
    code = f"add.{rounding}.f32 %r1, 0f3F800000, 0f33C00000; st.global.b32 [%rd1], %r1;"
    assert run(code)[0] == bits


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("st.global.b32 [%rd1+4], %r0;", "outside the kernel's tensors"),
        ("ld.global.b32 %r1, [%rd1+-4];", "outside the kernel's tensors"),
        ("ld.global.v2.b32 {%r1, %r2}, [%rd1];", "misaligned"),
        ("st.shared.b32 [64], %r0;", "beyond the 64 bytes of shared memory"),
        ("ld.local.b32 %r1, [depot+16];", "local memory"),
        ("trap;", "traps"),
        ("setp.eq.u32 %p0, %r0, 5; @%p0 bra x; bar.sync 0; x: bar.sync 0;", "wait for each other"),
        (
            """setp.eq.u32 %p0, %r0, 0; @%p0 mbarrier.init.shared.b64 [8], 1;
            @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [8], 16;
            mbarrier.try_wait.parity.shared.b64 %p1, [8], 0;""",
            "never ends",
        ),
    ],
)
def test_a_fault_is_raised(code, message):
    with pytest.raises(Fault, match=message):
        run(code)


@pytest.mark.parametrize("code", ["brev.b32 %r1, %r0;", "add.relu.f32 %r1, %r0, %r0;"])
def test_an_unknown_instruction_is_refused_even_if_it_is_not_reached(code):
    with pytest.raises(NotImplementedError, match="does not know the instruction"):
        run(f"ret; {code}")


@pytest.mark.parametrize(
    "change",
    [{"address": 8}, {"strides": (36, 1)}, {"shape": (0, 32)}, {"box": (512, 32)}, {"box": (8, 4)}],
    ids=str,
)
def test_a_tensor_map_keeps_the_drivers_rules(change):
    sound = {"address": 16, "shape": (9, 32), "strides": (32, 1), "box": (8, 32)}
    TensorMap(**sound, itemsize=2, swizzle_bytes=64)
    with pytest.raises(Fault, match="tensor map"):
        TensorMap(**sound | change, itemsize=2, swizzle_bytes=64)
