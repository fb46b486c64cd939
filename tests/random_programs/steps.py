"""The small steps of a random program: each adds an op, or a few that belong together."""

import math

from tests.random_programs.draft import FLOATS, INTEGERS, Unfit

UNARY = """
    -{x}; abs({x}); relu({x}); sign({x}); {x} * 3; {x} + 1; 2 - {x}; {x} * {x}; clamp({x}, -1, 2);
    {x} * 1; {x} + 0; {x} - 0; -(-{x}); {x} * 0; {x} > 0; {x} == {x}; clone({x}); {x} * 0.5
"""
UNARY_OF_FLOATS = """
    sigmoid({x}); tanh({x}); sin({x}); cos({x}); gelu({x}); silu({x}); erf({x}); floor({x});
    round({x}); exp(-abs({x})); exp(clamp({x}, -4, 2)); sqrt(abs({x}) + 1); log(abs({x}) + 0.5);
    rsqrt({x} * {x} + 1); {x} / 4; {x} / 3; {x} / 1; {x} ** 2; {x} * -1.5; detach({x})
"""
BINARY = """
    {x} + {y}; {x} * {y}; {y} - {x}; {x} + {y}; {x} * {y}; maximum({x}, {y}); minimum({y}, {x});
    {x} < {y}; {x} == {y}; {x} / (abs({y}) + 1); where({y} > 0, {x}, 0); where({x} >= {y}, {y}, {x})
"""
BINARY_OF_INTEGERS = "{x} & {y}; {x} | {y}; {x} ^ ~{y}; {x} // ({y} % 5 + 1); {x} % ({y} % 5 - 7)"


def one_of(d, templates, **names):
    return d.let(d.choice(templates.split(";")).strip().format(**names))


def listed(items):
    return f"[{', '.join(map(str, items))}]"


def at(axis, item):
    return f"[{':, ' * axis}{item}]"


def resized(x, axis, size):
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def new_input(d):
    dtype = d.choice([*FLOATS, *INTEGERS, "bool"]) if d.chance(0.3) else d.dtype
    return d.input([d.size() for _ in range(d.choice([2, 2, 3, 1, 2, 3, 0, 4, 2, 3]))], dtype)


def unary(d, x=None):
    x = x or d.pick()
    return one_of(d, UNARY_OF_FLOATS if x.is_float and d.chance(0.6) else UNARY, x=x)


def singular(d):
    """Only of inputs, where no rounding decides between a number and a NaN."""
    x = d.pick(lambda x: x.name.startswith("x"))
    one_of(d, "log({x}); sqrt({x}); 1 / {x}; exp({x}); rsqrt({x}); {x} / {x}", x=x)


def broadcast_partner(d, x, dtype=None):
    def fits(y):
        return all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1]))

    if dtype is None and d.chance(0.5):
        return d.choice([y for y in reversed(d.values) if y is not x and fits(y)] or [x])
    shape = [1 if n is None or d.chance(0.25) else n for n in x.shape[d.number(0, x.rank) // 2 :]]
    dtype = dtype or (d.choice([*FLOATS, *INTEGERS, "bool"]) if d.chance(0.15) else x.dtype)
    return d.input(shape[-1:] if d.chance(0.25) else shape, dtype)


def binary(d, x=None):
    x = x or d.pick()
    y = broadcast_partner(d, x)
    has_bits = not (x.is_float or y.is_float) and d.chance(0.5)
    return one_of(d, BINARY_OF_INTEGERS if has_bits else BINARY, x=x, y=y)


def two_results(d):
    """Values that nothing has read meet, so a kernel that makes both has to line them up."""
    if len(recent := d.unread()[-3:]) < 2:
        raise Unfit
    x, y, *_ = d.shuffled(recent)
    templates = "{x} - {y}; {x} * {y}; {x} - swap({y}); {x}[..., None] + {y}; maximum({x}, {y})"
    return one_of(d, templates, x=x, y=y)


def with_its_own_view(d, x=None):
    """Two places of one value meet, so neither reader can be where the value is made."""
    x = x or d.pick(lambda x: x.rank)
    templates = "{x} + flip({x}, [{axis}]); {x} * reshape(swap({x}), {shape}); {x} - {x}{first}"
    templates += "; {x} + reshape(swap({x}) - amax(swap({x}), [-1], True), {shape})"
    axis = d.axis(x)
    return one_of(d, templates, x=x, axis=axis, shape=listed(x.sizes()), first=at(axis, ":1"))


def with_positions(d):
    x = d.pick(lambda x: x.rank)
    templates = "{x} + arange({n}, {x}) % 3; {x} * {n}; where(arange({n}, {x}) < 2, {x}, 1)"
    one_of(d, templates, x=x, n=x.size(-1))


def with_a_fill(d):
    x = d.pick()
    fill = d.let(f"full({listed(x.sizes())}, {d.choice([0, 1, 2])}, {x})")
    d.let(f"{x} + {unary(d, fill) if d.chance(0.5) else fill}")


def cast(d):
    x = d.pick()
    for _ in range(d.number(1, 2)):
        dtype = d.choice([*FLOATS, *FLOATS, *INTEGERS, "bool"])
        if x.is_float and dtype in INTEGERS:  # what does not fit has no agreed value
            x = d.let(f"clamp(where({x} == {x}, {x} * 8, 0), 0, 100)")
        x = d.let(f"cast({x}, {dtype})")


def permute(d, x=None):
    x = x or d.pick(lambda x: x.rank > 1)
    return d.let(f"permute({x}, {d.shuffled(range(x.rank))})" if d.chance(0.5) else f"swap({x})")


def reshape(d, x=None):
    x = x or d.pick()
    sizes, kind = x.sizes(), d.choice(["merge", "split", "regroup", "flatten", "unit"])
    axis = d.number(0, max(x.rank - 1, 0))
    if kind == "merge" and axis + 1 < x.rank:
        sizes[axis : axis + 2] = [f"{sizes[axis]} * {sizes[axis + 1]}"]
    elif kind == "flatten":
        sizes = [" * ".join(part) or "1" for part in (sizes[:axis], sizes[axis:])]
    elif kind == "unit" or not x.rank:
        sizes.insert(d.number(0, x.rank), "1")
    else:
        span = slice(axis, axis + 1) if kind == "split" else slice(0, x.rank)
        whole = math.prod(int(size) for size in sizes[span] if size.isdigit())
        part = d.choice([n for n in range(2, min(whole, 65)) if whole % n == 0])
        sizes[span] = d.shuffled([part, whole // part, *(n for n in sizes[span] if "." in n)])
    return d.let(f"reshape({x}, {listed(sizes)})")


def some_slice(d):
    return d.choice([None, 1, 2, -2]), d.choice([None, None, -1, 3]), d.choice([1, 1, 2, 3])


def sliced(d, x, axis, span):
    return d.let(f"{x}{at(axis, ':'.join(str(n or '') for n in span))}")


def narrow(d, x=None):
    x = x or d.pick(lambda x: x.rank)
    axis = d.axis(x)
    for _ in range(d.choice([1, 1, 2])):
        x = sliced(d, x, axis, some_slice(d))
    return x


def other_view(d, x=None):
    x = x or d.pick(lambda x: x.rank)
    axis, fill = d.axis(x), d.choice([0, 1])
    kinds = [
        f"flip({x}, [{axis}])",
        f"{x}{at(axis, d.choice([0, -1, 1]))}",
        f"expand({x}, {listed([2, *x.sizes()])})",
        f"expand(expand({x}, {listed([1, *x.sizes()])}), {listed([3, *x.sizes()])})",
        f"expand({x}{at(axis, ':1')}, {listed(x.sizes())})",
        f"pad({x}, {axis}, {d.number(-1, 2)}, {d.number(-1, 3)}, {fill})",
        f"repeat({x}, 2, {axis})",
        f"cat([{x}{at(axis, '1:')}, -{x}{at(axis, ':1')}], {axis})",
        f"{x}{at(axis, '1:')} - {x}{at(axis, ':-1')}",
    ]
    return d.let(d.choice(kinds))


def view(d, x=None):
    return d.choice([permute, reshape, narrow, other_view])(d, x)


def view_chain(d):
    x = d.pick(lambda x: x.rank > 1)
    for step in d.choice([[permute] * 2, [reshape] * 2, [reshape, permute] * 2, [view] * 3]):
        x = step(d, x)


def concat(d):
    x = d.pick(lambda x: x.rank)
    axis = d.axis(x)
    parts = [d.partner(resized(x, axis, d.size()), x.dtype) for _ in range(d.number(1, 2))]
    d.let(f"cat({listed(d.shuffled([x, *parts]))}, {axis})")


def assign(d, x=None):
    x = x or d.pick(lambda x: x.rank)
    axis, span = d.axis(x), some_slice(d)
    old = sliced(d, x, axis, span)
    d.values.pop()  # unless the patch is made of it, only its shape was wanted
    patch = d.let(f"{old} + {old}") if d.chance(0.3) else d.partner(old.shape, x.dtype)
    return d.let(f"assign({x}, {patch}, {axis}, {', '.join(map(str, span))})")


def reduce(d, x=None):
    x = x or d.pick(lambda x: x.rank)
    axes = sorted({x.rank - 1 if d.chance(0.4) else d.axis(x) for _ in range(d.number(1, 3))})
    templates = """sum({x}, {axes}, {keep}); amax({x}, {axes}, {keep}); sum({x}, {axes}, {keep});
        amin({x}, {axes}, {keep}); argmax({x}, {axis}, {keep}); any({x} > 1, {axis}, {keep});
        argmin({x}, {axis}, {keep}); all({x} < 2, {axis}, {keep})"""
    if x.is_float and d.chance(0.5):
        templates = """mean({x}, {axes}, {keep}); var({x}, {axes}, {keep});
            logsumexp({x}, {axes}, {keep}); prod(tanh({x}) * 0.25 + 1, {axis}, {keep})"""
    y = one_of(d, templates, x=x, axes=axes, axis=axes[-1], keep=d.chance(0.6))
    return one_of(d, "{x} - {y}; {x} * {y}", x=x, y=y) if y.rank == x.rank and d.chance(0.5) else y


def scan(d):
    x = d.pick(lambda x: x.rank)
    templates = "cumsum({x}, {axis}); cumsum({x}, {axis}); cumprod(sign({x}) * 2 - 1 > 0, {axis})"
    templates += "; cumprod(tanh({x}) * 0.125 + 1, {axis}); sorted({x}, {axis})"
    one_of(d, templates, x=x, axis=d.axis(x))


def normalise(d, x=None):
    x = x or d.floats()
    kind, axis = d.choice(["softmax", "layer_norm", "log_softmax", "rms_norm"]), d.axis(x)
    if "softmax" in kind:
        return d.let(f"{kind}({x}, {d.choice([-1, axis])})")
    affine = [d.input(x.shape[-1:], x.dtype) for _ in range(1 + (kind == "layer_norm"))]
    return d.let(f"{kind}({x}, {', '.join(map(str, affine))})")


def indices(d, x, axis, shape):
    return d.let(f"{d.partner(shape, 'i64')} % {x.size(axis)}")


def distinct_indices(d, x, axis):
    n = x.size(axis)
    return d.let(f"((arange({n}, {x}) + {d.number(0, 3)}) % {n})[::{d.number(1, 3)}]")


def gather(d):
    x = d.pick(lambda x: x.rank)
    axis, kind = d.axis(x), d.choice(["index_select", "gather", "subscript", "embedding"])
    if kind == "gather":
        d.let(f"gather({x}, {indices(d, x, axis, resized(x, axis, d.size()))}, {axis})")
    elif kind == "index_select":
        d.let(f"index_select({x}, {indices(d, x, axis, [d.size()])}, {axis})")
    elif kind == "embedding" and x.rank == 2:
        d.let(f"embedding({indices(d, x, 0, [d.size(), 2])}, {x})")
    else:
        index = indices(d, x, axis, [d.size() for _ in range(d.number(1, 2))])
        d.let(f"{x}{at(axis, f'cast({index} - {x.size(axis)} * ({index} % 2), i32)')}")


def scatter(d, x=None):
    x = x or (scatter(d) if d.chance(0.15) else d.pick(lambda x: x.rank))
    axis, kind = d.axis(x), d.choice(["index_add", "scatter_add", "index_copy", "scatter"])
    if kind == "index_copy":
        index = distinct_indices(d, x, axis)
        new = d.partner(resized(x, axis, index.shape[0]), x.dtype)
        return d.let(f"index_copy({x}, {index}, {new}, {axis})")
    shape = resized(x, axis, 1 if kind == "scatter" else d.size())
    new = d.partner(shape, x.dtype)
    index = indices(d, x, axis, shape[axis : axis + 1] if kind == "index_add" else shape)
    operands = f"{index}, {new}" if kind == "scatter" else f"{new}, {index}"
    y = d.let(f"{kind}({x}, {operands}, {axis})")
    return d.let(f"{y} + {x}") if d.chance(0.3) else y


def _can_be_written(x):
    return x.rank and 0 not in x.example.stride()


def write_an_input(d):
    """For the builder, in which a write comes last."""
    free = {i.name for i in d.inputs if not i.const and "expanded" not in i.layouts}
    x = d.pick(lambda x: x.name in free - {target for target, _ in d.writes})
    updates = [binary, assign, scatter, with_its_own_view]
    same = [y for y in d.values if (y.shape, y.dtype) == (x.shape, x.dtype) and y is not x]
    new = d.choice(same) if same and d.chance(0.3) else d.choice(updates)(d, x)
    if d.chance(0.2) and new.rank:
        new = one_of(
            d, "flip({x}, [0]); {x} + flip({y}, [0]); {x} * amax({y}, [-1], True)", x=new, y=x
        )
    if (new.shape, new.dtype) != (x.shape, x.dtype):
        raise Unfit
    d.writes.append((x.name, new.name))


def update_a_cache(d):
    cache = d.input([d.choice([12, 40]), d.size()], d.dtype)
    if "expanded" in d.inputs[-1].layouts or d.inputs[-1].const:
        raise Unfit
    start, rows = d.number(0, 8), d.number(1, 3)
    new = unary(d, d.partner([rows, cache.shape[1]], d.dtype))
    if d.frontend == "torch":
        d.do(f"{cache}[{start} : {start + rows}] = {new}")
    else:
        span = f"0, {start}, {start + rows}, 1"
        old, cache = cache, d.let(f"assign({cache}, cast({new}, {d.dtype}), {span})")
        d.writes.append((old.name, cache.name))
    d.let(f"sum({cache}, [0], False)")


def mutate(d):
    """For torch: of an input, an intermediate or a view of either, at any point."""
    x = (
        d.pick(_can_be_written)
        if d.chance(0.5)
        else d.choice(list(filter(_can_be_written, d.values)))
    )
    if d.chance(0.4):
        x = d.choice([permute, narrow])(d, x)
    y = f"clone({broadcast_partner(d, x)})"  # eager promises nothing if the two sides overlap
    axis, kind = d.axis(x), d.number(0, 7)
    if kind < 2:
        index = distinct_indices(d, x, axis)
        new = d.input(resized(x, axis, index.shape[0]), x.dtype)
        d.do(f"{x}{at(axis, index)} = {new}" if kind else f"{x}.index_add_({axis}, {index}, {new})")
    else:
        y = f"{y}.to({x.dtype})" if x.is_float else f"({y} > 0)"
        lines = [f"add_({y})", f"mul_({y})", f"copy_({y})", "relu_()", f"masked_fill_({y} > 0, 2)"]
        d.do(f"{x}.{d.choice(lines)}")


def only_in_torch(d):
    x = d.pick(lambda x: x.rank)
    templates = """{x}.roll(2, {axis}); {x}.tril(); {x}.triu(1); {x}.diagonal(0, -1, -2).clone();
        {x}.unfold({axis}, 2, 1).clone(); {x}.contiguous(); {x}.chunk(2, {axis})[-1];
        torch.stack([{x}, {x} * 2], {axis}); {x}.repeat(*[2] * {x}.ndim); {x}.max({axis}).values;
        {x}.masked_fill({x} < 0, 1); {x}.unbind({axis})[0]; torch.zeros_like({x}); {x}.flatten();
        F.pad({x}[None, None], (1, 1, 0, 0), 'replicate'); F.avg_pool1d({x}, 2); {x}.sum();
        {x}.clamp(-1, 2)"""
    one_of(d, templates, x=x, axis=d.axis(x))
