"""The larger steps: shapes of code that a fusion rule looks for, and near misses of them."""

import math

from tests.random_programs import steps
from tests.random_programs.draft import INTEGERS
from tests.random_programs.steps import listed, one_of

EPILOGUE_STEPS = [steps.binary, steps.unary, steps.view] * 2 + [steps.with_its_own_view]


def matrix(d, rows, columns, dtype, batch=(), depth=1):
    """An operand that may be stored transposed. It keeps a product of that depth near 1."""
    scale = 1 / math.sqrt(max(depth, 1) if isinstance(depth, int) else 16)
    if d.chance(0.4):
        return d.let(f"swap({d.partner([*batch, columns, rows], dtype, scale)})")
    return d.partner([*batch, rows, columns], dtype, scale)


def factor(d, least_rank=1):
    """The interpreter takes a batch one matrix at a time, so a large one becomes rows."""
    x = d.floats(least_rank)
    sizes = x.sizes()
    if math.prod(n if isinstance(n, int) else 7 for n in x.shape[:-2]) <= 8:
        return x
    return d.let(f"reshape({x}, [{' * '.join(sizes[:-1])}, {sizes[-1]}])")


def times_weights(d, x, columns=None):
    depth = x.shape[-1]
    batch = [1 if d.chance(0.2) else n for n in x.shape[:-2]] if d.chance(0.3) else []
    w = matrix(d, depth, d.size() if columns is None else columns, x.dtype, batch, depth)
    return d.let(f"{x} @ {w}")


def epilogue(d, x):
    for _ in range(d.number(0, 3)):
        with d.attempt():
            x = d.choice(EPILOGUE_STEPS)(d, x)
    return x


def product(d):
    x = d.pick(lambda x: x.rank and x.dtype in INTEGERS) if d.chance(0.05) else factor(d)
    if d.chance(0.3):
        x = one_of(d, "{x} * 0.5; {x} / 4; swap({x}); {x} * 3", x=x)
    if d.chance(0.15) and x.rank > 1:
        w = matrix(d, x.shape[-1], d.size(), x.dtype, depth=x.shape[-1])
        y = d.let(f"{x} @ expand({w}, {listed([*x.sizes()[:-2], *w.sizes()])})")
    elif d.chance(0.3):
        other = d.pick(lambda y: 1 < y.rank <= x.rank < 4 and y.shape[-1:] == x.shape[-1:])
        y = d.let(f"{x} @ swap({other})")
    else:
        y = times_weights(d, x)
    epilogue(d, one_of(d, "{y} * 0.125; swap({y}); {y} / 2; {y} * 3", y=y) if d.chance(0.3) else y)


def aligned_product(d):
    """Shapes that the tensor cores take whole: skinny, several tiles, ragged in one way only."""
    d.most_elements = 1 << 17
    d.gpu_tiles, d.chip = True, d.choice(["tiny", "tiny", "small", d.chip])
    dtype = d.choice(["bf16", "f16", "bf16", "f16", "f32"])
    symbols = [size for size in d.sizes if isinstance(size, str)]
    rows = d.choice([256, 1, 4, 16, 64, 72, 128, 130, 200, 384, *symbols])
    depth, columns = d.choice([64, 16, 32, 72, 128]), d.choice([128, 1, 8, 64, 136, 256, 264])
    x = matrix(d, rows, depth, dtype, [2] * d.chance(0.2))
    d.choice([_plain, _plain, gated, summed])(d, x, columns)


def _plain(d, x, columns):
    epilogue(d, times_weights(d, x, columns))


def gated(d, x=None, columns=None):
    x, columns = x or factor(d), columns or d.size()
    a, b = (times_weights(d, x, columns) for _ in range(2))
    epilogue(d, one_of(d, "silu({a}) * {b}; {a} * {b}; {a} - {b}; maximum({a}, {b})", a=a, b=b))


def summed(d, x=None, columns=None):
    x, columns = x or factor(d, 2), columns or d.size()
    total = times_weights(d, x, columns)
    for _ in range(d.number(1, 2)):
        other = d.partner([*x.shape[:-1], d.choice([x.shape[-1], d.size()])], x.dtype)
        total = d.let(f"{total} + {times_weights(d, other, columns)}")
    epilogue(d, total)


def product_and_factor_sums(d):
    """As for the gradients of a linear layer's weight and bias."""
    x = d.floats(2)
    x = d.let(f"reshape({x}, [{' * '.join(x.sizes()[:-1])}, {x.size(-1)}])")
    y = d.partner([x.shape[0], d.size()], x.dtype, 0.25)
    lines = [f"swap({x}) @ {y}", f"sum({x}, [0], False)", f"sum({y}, [0], True)"]
    for line in d.shuffled(lines[: d.number(2, 3)]):
        epilogue(d, d.let(line))
    _maybe_joined(d)


def statistic_of_a_wide_product(d):
    d.most_elements = 1 << 15
    logits = times_weights(d, factor(d, 2), d.choice([140, 256, 300]))
    logits = steps.binary(d, logits) if d.chance(0.3) else logits
    if d.chance(0.3):
        labels = steps.indices(d, logits, -1, [*logits.shape[:-1], 1])
        d.let(f"-gather(log_softmax({logits}, -1), {labels}, {logits.rank - 1})")
    elif d.chance(0.4):
        forms = "argmax({y}, -1); argmin({y}, -1); sum(log_softmax({y}, -1), [-1], False)"
        one_of(d, forms, y=logits)
    else:
        statistic = d.choice(["logsumexp", "amax", "mean", "sum", "amin"])
        d.let(f"{statistic}({logits}, [-1], {d.chance(0.5)})")
    d.values[:] = [x for x in d.values if x is not logits]


def rows_and_columns(d):
    x = d.floats(2)
    y = steps.normalise(d, x) if d.chance(0.7) else d.let(f"mean({x}, [-1], True)")
    summand = d.choice([x, f"{x} * {y}", f"sin({x})"])
    d.let(f"sum({summand}, {list(range(x.rank - 1))}, {d.chance(0.5)})")
    _maybe_joined(d)


def _maybe_joined(d):
    if d.chance(0.4):
        with d.attempt():
            steps.two_results(d)


def deep_product(d):
    d.most_elements, depth = 1 << 17, d.choice([4096, 8192])
    x = matrix(d, d.choice([1, 5, 16]), depth, d.dtype)
    y = times_weights(d, x, d.choice([1, 3, 16]))
    d.values[:] = [x for x in d.values if depth not in x.shape]
    epilogue(d, y)


def long_rows(d):
    """Too long for the registers, and then too long for one program."""
    d.most_elements, length = 1 << 19, d.choice([8200, 135_000, 16384, 20_001, 135_000])
    shape = [length, d.choice([2, 9])] if d.chance(0.2) else [d.choice([1, 2]), length]
    x = d.input(shape, d.choice(["f32", "f32", "f64", "bf16", "i32"]))
    axis = shape.index(length)
    templates = (
        "sum({x}, [{axis}], True); amax(-1 - abs({x}), [{axis}], False); argmin({x}, {axis}, False)"
    )
    if x.is_float:
        templates += "; logsumexp({x}, [{axis}], True); var({x}, [0, 1], False)"
    if length < 100_000:
        templates += "; softmax({x} * 1.0, {axis}); cumsum({x}, {axis})"
    y = one_of(d, templates, x=x, axis=axis)
    d.values[:] = [x for x in d.values if x is y or length not in x.shape]


def across_a_transpose(d):
    x = d.input([*[2] * d.chance(0.3), d.choice([16, 40, 70]), d.choice([17, 64, 66])], d.dtype)
    d.let(f"{d.input([*x.shape[:-2], x.shape[-1], x.shape[-2]], d.dtype)} + swap({x})")


def image_layer(d):
    found = [x for x in d.values if x.rank == 4 and x.is_float]
    x = d.choice(found) if found else d.input([2, d.choice([3, 1]), d.size(), d.size()], d.dtype)
    if d.chance(0.3):
        w = d.input([d.choice([4, 1]), x.shape[1], 3, 3], x.dtype, 0.25)
        x = d.let(f"conv({x}, {w}, {d.number(1, 2)}, 1, 1, 1)")
    else:
        window = d.choice(["2, 2, 0", "3, 2, 1", "3, 1, 1", "2, 3, 1"])
        x = d.let(f"{d.choice(['max_pool', 'avg_pool'])}({x}, {window})")
    epilogue(d, x)


def torch_layer(d):
    """What only reaches the compiler by way of ATen."""
    x = factor(d, 2)
    names = {"x": x, "w": d.input([d.size(), x.shape[-1]], x.dtype, 0.25)}
    names |= {"bias": d.input(names["w"].shape[:1], x.dtype)}
    names |= {"c": d.input(x.shape[1:2], x.dtype), "i": steps.indices(d, x, 1, x.shape[:1])}
    templates = """F.linear({x}, {w}, {bias});
        F.gelu(F.linear({x}, {w}, {bias}), approximate='tanh');
        torch.einsum('...k,nk->n...', {x}, {w});
        torch.addmm({x}, {x} @ {w}.T, {w}, beta=2, alpha=3);
        F.cross_entropy({x}, {i}); F.cross_entropy({x}, {i}, ignore_index=1, reduction='none');
        F.batch_norm({x}, {c}, {c} * {c} + 1, training=False);
        F.batch_norm({x}, None, None, {c}, {c}, training=True); F.group_norm({x}, 1, {c}, {c});
        F.normalize({x}); torch.lerp({x}, {x}.flip(0), 0.25); {x}.std(-1, correction=0);
        F.interpolate({x}[None, None].flatten(3), scale_factor=2); {x}.topk(2).values;
        {x}.index_put(({i} * 0,), {x}, accumulate=True);
        {x}.clone().as_strided((2, 2), (1, 2), 1)"""
    epilogue(d, one_of(d, templates, **names))
