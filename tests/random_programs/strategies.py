"""The Hypothesis strategy that draws a whole case."""

from hypothesis import assume
from hypothesis import strategies as st

from tests.random_programs import inference, layers, motifs, steps
from tests.random_programs.attention import attention, trained_attention
from tests.random_programs.case import Case
from tests.random_programs.draft import FLOATS, Draft

WEIGHTS = {
    steps.unary: 12,
    steps.binary: 16,
    steps.view: 14,
    steps.reduce: 12,
    steps.normalise: 5,
    steps.cast: 5,
    steps.gather: 5,
    steps.scatter: 5,
    steps.view_chain: 3,
    steps.concat: 3,
    steps.assign: 3,
    steps.scan: 3,
    steps.new_input: 2,
    steps.with_positions: 2,
    steps.with_its_own_view: 3,
    steps.two_results: 4,
    steps.with_a_fill: 1,
    steps.singular: 1,
    steps.update_a_cache: 1,
    motifs.product: 8,
    attention: 3,
    trained_attention: 1,
    motifs.aligned_product: 3,
    motifs.gated: 2,
    motifs.summed: 2,
    motifs.product_and_factor_sums: 2,
    motifs.statistic_of_a_wide_product: 2,
    motifs.rows_and_columns: 2,
    motifs.deep_product: 1,
    motifs.long_rows: 2,
    motifs.across_a_transpose: 1,
    motifs.image_layer: 3,
    inference.narrow_weights: 3,
    inference.product_in_8_bits: 1,
    inference.decoding: 3,
    layers.convolution: 5,
    layers.experts: 3,
    layers.recurrence: 3,
}
ONLY_FOR = {
    "builder": {steps.write_an_input: 5},
    "torch": {
        steps.mutate: 12,
        steps.only_in_torch: 10,
        motifs.torch_layer: 6,
        layers.flexible_attention: 3,
    },
}
# A gradient is of the last value, so only a program that ends in attention is sure to train it.
ENDING_IN_ATTENTION = {"builder": 0.05, "torch": 0.15}


@st.composite
def cases(draw, frontend, only=None):
    """With `only`, a step or a motif, the program ends in that one."""
    d = Draft(draw, frontend)
    only = only or (trained_attention if d.chance(ENDING_IN_ATTENTION[frontend]) else None)
    menu = [step for step, weight in (WEIGHTS | ONLY_FOR[frontend]).items() for _ in range(weight)]
    with d.attempt():
        steps.new_input(d)
    for _ in range(d.number(0, 1) if only else d.choice([1, 1, 2, 2, 3, 3, 4, 6])):
        _add_one_of(d, menu)
    _add_one_of(d, [only] if only else menu)
    written = {new for _, new in d.writes}
    outputs = [x for x in reversed(d.unread()) if x.name not in written or d.chance(0.3)]
    assume(outputs)
    if d.chance(0.3):
        outputs.append(d.choice(d.values))
    gradients = _gradients(d, outputs[0]) if d.trains or d.chance(0.4) else ()
    options = {"gpu_tiles": d.gpu_tiles} | ({"level": d.number(0, 3)} if d.chance(0.1) else {})
    options |= {"attention": d.choice(["kernel", "auto", "library"])} if frontend == "torch" else {}
    flags = {"tf32": d.chance(0.15), "deterministic": d.chance(0.05), "dynamic": d.chance(0.5)}
    flags |= {"wide": d.chance(0.1), "split": d.splits or d.chance(0.25)}
    options |= {"gemm": "library"} if d.chance(0.05) else {}
    if any("conv" in line for line in d.lines):
        options |= {"convolution": d.choice(["triton", "triton", "triton", "auto", "library"])}
    return Case(
        frontend,
        tuple(d.inputs),
        tuple(d.lines),
        tuple(x.name for x in outputs),
        tuple(d.writes),
        gradients,
        tuple(d.calls),
        options,
        d.chip,
        d.number(1, 40) if d.gpu_tiles and d.chance(0.5) else 0,
        tuple(name for name, is_set in flags.items() if is_set),
    )


def _add_one_of(d, menu):
    length = len(d.lines)
    for _ in range(4):
        with d.attempt():
            d.choice(menu)(d)
        if len(d.lines) > length:
            return


def _gradients(d, output):
    """Adds the upstream gradient as the last input."""
    written = {target for target, _ in d.writes} | d.mutated()
    names = [x.name for x in d.inputs if x.dtype in FLOATS]
    wanted = tuple(name for name in names if name not in written and not d.chance(0.2))
    count, d.most_elements = len(d.inputs), output.example.numel() * 1000
    with d.attempt():
        if output.is_float and wanted:
            d.input(output.shape, output.dtype)
    return wanted if len(d.inputs) > count else ()
