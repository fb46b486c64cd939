"""The motifs of convolutions, experts, recurrences and FlexAttention."""

from tests.random_programs import steps
from tests.random_programs.motifs import epilogue, matrix
from tests.random_programs.steps import one_of


def convolution(d):
    """Its weights are finite, since torch's kernels differ on whether they multiply the padding."""
    d.most_elements, is_torch = 1 << 16, d.frontend == "torch"
    axes = d.choice([2, 2, 1, 3]) if is_torch else 2
    groups, channels, filters = d.choice(
        [(1, 5, 7), (1, 16, 24), (1, 3, 16), (6, 1, 1), (3, 1, 2), (2, 2, 3), (2, 9, 8), (1, 1, 1)]
    )
    plane = [d.choice([7, 4, 12, d.size()] if axes < 3 else [3, 4]) for _ in range(axes)]
    x = d.input([d.choice([2, 1, d.size()]), groups * channels, *plane], d.dtype)
    x = d.let(f"relu({x}) - 1") if d.chance(0.3) else x
    window, *sliding = (
        [d.choice(options) for _ in plane]
        for options in ([3, 1, 2, 4], [1, 2, 1, 3], [1, 0, 2], [1, 1, 2])
    )
    is_transposed = is_torch and d.chance(0.4)
    sides = [groups * channels, filters] if is_transposed else [groups * filters, channels]
    w = d.input([*sides, *window], x.dtype, 0.125)
    w = d.let(f"where(abs({w}) < 8, {w}, 0)")
    bias = d.input([groups * filters], x.dtype) if is_torch and d.chance(0.5) else None
    if is_transposed:
        geometry = sliding[0], sliding[1], [n - 1 for n in sliding[0]], groups, sliding[2]
        y = d.let(f"F.conv_transpose{axes}d({x}, {w}, {bias}, *{geometry})")
    elif is_torch:
        y = d.let(f"F.conv{axes}d({x}, {w}, {bias}, *{sliding}, {groups})")
    else:
        y = d.let(f"conv({x}, {w}, *{sliding}, {groups})")
    if d.chance(0.4):
        pixels = [0, *range(2, axes + 2)]
        one_of(
            d,
            "({y} - mean({y}, {a}, True)) * var({y}, {a}, True); sum({y} * {y}, {a}, False)",
            y=y,
            a=pixels,
        )
    epilogue(d, y)


def experts(d):
    """torch traces a grouped GEMM only in bf16, and with rows of whole multiples of 16 bytes."""
    d.most_elements, is_torch = 1 << 16, d.frontend == "torch"
    dtype, groups = "bf16" if is_torch else d.dtype, d.choice([3, 1, 2, 7])
    sizes = [8, 16, 40, 72, 136] + ([] if is_torch else [1, 5, *d.sizes])
    rows, depth, columns = (d.choice(sizes) for _ in range(3))
    x = matrix(d, rows, depth, dtype)
    if d.chance(0.25):
        x = d.let(f"index_select({x}, {steps.indices(d, x, 0, [rows])}, 0)")
    layout = d.choice(["rows", "rows", "rows", "depth", "columns"])
    length = x.size(int(layout == "depth"))
    ends = d.let(f"cast(sorted({d.input([groups], 'i64')} % ({length} + 1), 0), i32)")

    def product(left):
        w = matrix(d, depth, columns, dtype, [] if layout == "depth" else [groups], depth)
        operands = "swap({w}), swap({x})" if layout == "columns" else "{x}, {w}"
        return one_of(d, f"grouped({operands}, {{ends}})", x=left, w=w, ends=ends)

    y = product(x)
    if d.chance(0.3):
        y = d.let(f"silu({y}) * {product(x)}")
    elif d.chance(0.3):
        y = d.let(f"{y} + {product(matrix(d, rows, depth, dtype))}")
    epilogue(d, y)


def recurrence(d):
    """Its inputs are kept finite, since an infinity meets a zero only in some orders."""
    x = d.floats()
    if d.chance(0.3):
        d.most_elements = 1 << 15
        x = d.input(d.shuffled([d.choice([300, 70, 1030]), d.choice([1, 3, 20])]), d.dtype)
    decay = d.partner(x.shape, x.dtype)
    a, x = (d.let(f"where(abs({each}) < 8, {each}, 0)") for each in (decay, x))
    name = d.choice(["linear_scan", "linear_scan", "best_path_scan"])
    epilogue(d, d.let(f"{name}(sigmoid({a}), {x}, {d.axis(x)}, {d.chance(0.4)})"))


def flexible_attention(d):
    d.most_elements, dtype = 1 << 16, d.choice(["f32", "bf16", "f16"])
    batch, shared, repeats = d.choice([1, 2]), d.choice([1, 2]), d.choice([1, 1, 2])
    queries, keys = (d.choice([70, 1, 17, 128, 150]) for _ in "qk")
    q = d.input([batch, shared * repeats, queries, 16], dtype)
    k, v = (d.input([batch, shared, keys, n], dtype) for n in (16, d.choice([16, 32])))
    q, k, v = (d.let(f"where(abs({x}) < 8, {x}, 0)") for x in (q, k, v))
    slopes = d.input([shared * repeats], "f32")
    slopes = d.let(f"where(abs({slopes}) < 8, {slopes}, 0) / 64")
    ids = d.let(f"sorted({d.input([max(queries, keys)], 'i64')} % 3, 0)")
    score = d.choice(["s", f"s + {slopes}[h] * (k - q)", "tanh(s / 4) * 4"])
    masks = ["k <= q", f"{ids}[q] == {ids}[k]", "(k - q + b) % 96 < 20", "k >= 0", "k > q + 60"]
    functions = f"lambda s, b, h, q, k: {score}, lambda b, h, q, k: {d.choice(masks)}"
    block = d.choice([32, 128, 16, 48, (64, 16)])
    epilogue(d, d.let(f"flex({q}, {k}, {v}, {functions}, {block})[{int(d.chance(0.2))}]"))
