"""The motifs of a language model's inference: narrow weights, 8-bit GEMMs, and decoding."""

from tests.random_programs import attention, steps
from tests.random_programs.motifs import epilogue, matrix
from tests.random_programs.steps import listed, one_of

FP8 = "f8e4m3", "f8e5m2"


def _symbols(d):
    return [size for size in d.sizes if isinstance(size, str)]


def _codes(d, shape, dtype):
    """Small integers or fp8, as they come out of whatever holds them, cast to `dtype`."""
    *outer, depth = shape
    kind = d.choice(["i8", "fp8", "interleaved", "halves", "words", "code book", "u8"])
    fields = {"interleaved": 2, "halves": 2, "words": 8}.get(kind, 1)
    if not isinstance(depth, int) or depth % fields:
        kind, fields = "i8", 1
    packed = [*outer, depth // fields if fields > 1 else depth]
    if kind == "fp8":
        stored = d.input(shape, d.choice(FP8))
        d.values.remove(stored)  # torch has few ops for it
        return d.let(f"cast({stored}, {dtype})")
    x = d.input(packed, {"i8": "i8", "words": "i32"}.get(kind, "u8"))
    if kind == "code book":
        return d.let(f"embedding(cast({x} & 15, i64), {d.input([16, 1], dtype)})[..., 0]")
    if fields == 1:
        return d.let(f"cast({x}, {dtype}) * 0.03125")
    nibbles = {
        "interleaved": f"cat([({x} & 15)[..., None], ({x} >> 4)[..., None]], -1)",
        "halves": f"cat([{x} & 15, {x} >> 4], -1)",
        "words": f"({x}[..., None] >> cast(arange(8, {x}) * 4, i32)) & 15",
    }
    sizes = listed([*x.sizes()[:-1], depth])
    return d.let(f"cast(reshape({nibbles[kind]}, {sizes}), {dtype}) * 0.25 - 2")


def _dequantised(d, rows, depth, dtype, batch=()):
    group = d.choice([depth, 16, 32, 64, 24])
    if not (isinstance(depth, int) and isinstance(group, int)) or depth % group:
        group = depth
    groups = [] if group == depth else [depth // group]
    codes = _codes(d, [*batch, rows, *groups, group], dtype)
    scales = [d.input([*batch, d.choice([rows, rows, 1]), *groups, 1], dtype, 0.2) for _ in "sz"]
    forms = "{c} * {s}; ({c} - {z}) * {s}; {c} * {s} + {z}; {c}"
    w = one_of(d, forms, c=codes, s=scales[0], z=scales[1])
    return d.let(f"reshape({w}, {listed([*w.sizes()[: len(batch) + 1], depth])})") if groups else w


def narrow_weights(d):
    d.most_elements, first = 1 << 17, len(d.values)
    dtype, symbols = d.choice(["bf16", "f16", "f32", d.dtype]), _symbols(d)
    rows, columns = d.choice([1, 1, 3, 16, 20, 70, *symbols]), d.choice([16, 1, 40, 130, *symbols])
    depth = d.choice([128, 32, 48, 64, 192, 50, 256, *symbols])
    x = matrix(d, rows, depth, dtype)

    def layer():
        if d.chance(0.2):
            experts = d.input([4, columns, depth], dtype, 0.2)
            chosen = steps.indices(d, experts, 0, [2])
            return d.let(f"{x} @ swap(index_select({experts}, {chosen}, 0))")
        w = _dequantised(d, columns, depth, dtype)
        return one_of(d, "{x} @ swap({w}); {x} @ swap({w}); swap({w} @ swap({x}))", x=x, w=w)

    layers = [layer() for _ in range(d.choice([1, 1, 2, 3]))]
    if len(layers) == 2:
        layers = [one_of(d, "silu({a}) * {b}; {a} + {b}", a=layers[0], b=layers[1])]
    if d.chance(0.8):  # otherwise a later step may read the weights too
        d.values[first:] = layers
    epilogue(d, layers[-1])


def product_in_8_bits(d):
    d.most_elements, d.gpu_tiles, symbols = 1 << 17, True, _symbols(d)
    rows, columns = d.choice([64, 1, 17, 130, 256, *symbols]), d.choice([64, 16, 24, 136, 1])
    depth, first = d.choice([64, 32, 48, 128, 300, 9]), len(d.values)
    x = d.input([rows, depth], d.dtype)
    if d.chance(0.5):
        codes = d.let(f"cast(round(where(abs({x}) < 3, {x}, 0) * 32), i8)")
        product = d.let(f"int8_product({codes}, {matrix(d, depth, columns, 'i8')})")
    else:
        w = d.input([columns, depth], FP8[0])
        product = d.let(f"fp8_product(cast({x}, {d.choice(FP8)}), swap({w}))")
    d.values[first:] = [product]
    epilogue(d, d.let(f"cast({product} * {d.input([columns], 'f32', 0.02)}, {d.dtype})"))


def decoding(d):
    """Few queries against a cache that may be shared by heads, narrow or paged."""
    d.most_elements, d.gpu_tiles, first = 1 << 19, d.gpu_tiles or d.chance(0.5), len(d.values)
    d.splits, dtype = d.chance(0.7), d.choice(["bf16", "f16", "f32", d.dtype])
    heads, group, queries = d.choice([1, 2]), d.choice([1, 2, 3]), d.choice([1, 1, 2, 5])
    keys, width = d.choice([256, 64, 100, 300, 512, *_symbols(d)]), d.choice([16, 32, 24])
    q = d.input([heads * group, queries, width], dtype)
    k, v = (_cache(d, heads, group, keys, width, dtype) for _ in "kv")
    s = one_of(d, "{q} @ swap({k}) * 0.25; cast({q} @ swap({k}), f32) / 5", q=q, k=k)
    places = f"arange({s.size(-1)}, {s})"
    position = d.input(d.choice([[1], [queries, 1], [heads * group, 1, 1]]), "i64")
    stored = d.input(d.choice([[keys], [heads * group, 1, keys]]), "bool")
    visible = """{j} <= abs({p}); {j} < {p}; ({j} <= abs({p}) * 4) & ({j} > abs({p})); {stored};
        {stored} & ({j} < abs({p})); {j} >= 0"""
    seen = one_of(d, visible, j=places, p=position, stored=stored)
    s = one_of(d, attention.MASKS, s=s, seen=seen)
    out = d.let(f"{attention.weights(d, s, dtype)} @ {v}")
    d.values[first:] = [out]
    epilogue(d, one_of(d, "{x}; permute({x}, [1, 0, 2])", x=out))


def _cache(d, heads, group, keys, width, dtype):
    if d.chance(0.25) and isinstance(keys, int) and keys % 4 == 0:
        page = d.choice([n for n in (4, 32, 64) if keys % n == 0])
        pages = d.input([3, heads, page, width], dtype)
        picked = d.let(f"index_select({pages}, {steps.indices(d, pages, 0, [keys // page])}, 0)")
        x = d.let(f"reshape(permute({picked}, [1, 0, 2, 3]), [{heads}, {keys}, {width}])")
    elif d.chance(0.25):
        x = _dequantised(d, keys, width, dtype, [heads])
    else:
        x = d.input([heads, keys, width], dtype)
    length = x.size(1)
    copies = f"expand({x}[:, None], [{heads}, {group}, {length}, {width}])"
    merged = f"reshape({copies}, [{heads * group}, {length}, {width}])"
    return d.let(d.choice([merged, f"repeat({x}, {group}, 0)"]))
