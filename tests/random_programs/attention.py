"""The motif of attention, in the spellings that models use and some that none would."""

from tests.random_programs import steps
from tests.random_programs.motifs import epilogue
from tests.random_programs.steps import listed, one_of

PRODUCTS = """
    {q} @ swap({k}) * 0.25; ({q} * 0.125) @ swap({k}); {q} @ swap({k}) / 3; {q} @ swap({k});
    swap({k} @ swap({q})) * 0.25; {q} @ swap({k} / 3); {q} @ swap({k}) + {q} @ swap(tanh({k}))
"""
# Whether the query `i` sees the key `j`.
VISIBLE = """
    {j} <= {i}; {j} <= {i}; {j} < {i}; {j} >= {i}; {j} <= {i} + 7; ({j} <= {i}) & ({i} - {j} < 20);
    abs({i} - {j}) < 9; {i} // 16 == {j} // 16; ({i} - {j}) % 32 < 5; ({j} < 4) | ({j} == {i});
    {j} // 32 != 1; {j} < 20; {j} >= 40; {i} * 2 >= {j} - 3; ~({j} > {i}); {i} < 33;
    cast({j} * 2654435761 + {i}, i32) > 0; ({j} * 1103515245 + 12345) * 1103515245 * 251 > 0;
    repeat({j}, 3, 0)[: {j}.shape[0]] * 3 <= {i}; ~cast({j} // 16 - {i} // 16, bool)
"""
MASKS = """
    where({seen}, {s}, -inf); where(~{seen}, -inf, {s}); where({seen}, {s}, -10000);
    {s} + where({seen}, 0, full([], -inf, {s})); {s} - cast(~{seen}, {s}.dtype) * 30000;
    {s} + where({seen}, full([], 0, {s}), -2.0 ** 15 * (1 if {s}.dtype == f16 else 2 ** 100))
"""
CHANGES = """
    tanh({s} / 4) * 4; {s} - abs({i} - {j}) * 0.125; relu({s}); -{s}; {s} * 8; clamp({s}, -2, 2);
    flip({s}, [-1]); flip({s}, [-2]); {s} - 9000; {s} * {s} * 0.125; {s}[..., 1:]
"""
DROPOUTS = "where({kept}, {p} * 2, 0); {p} * {kept} * 1.25"


def attention(d):
    d.most_elements, d.gpu_tiles = 1 << 16, d.gpu_tiles or d.chance(0.5)
    dtype, symbols = d.choice(["bf16", "f16", d.dtype]), [n for n in d.sizes if isinstance(n, str)]
    batch, width = (
        d.choice([[2], [1, 2], [], [2, 2], [1]]),
        d.choice([16, 32, 64, 8, 24, 1, *symbols]),
    )
    queries = d.choice([32, 1, 5, 17, 64, 70, 130, *symbols])
    keys = queries if d.chance(0.5) else d.choice([16, 3, 33, 64, 150, 1, *symbols])
    shared = [*batch[:-1], 1] if batch and d.chance(0.2) else batch
    q, k = _heads(d, batch, queries, width, dtype), _heads(d, shared, keys, width, dtype)
    v = _heads(d, shared, keys, d.choice([width, width, width, 16, 5, 1]), dtype)
    first = len(d.values)
    if d.frontend == "torch" and d.chance(0.25):
        out = _in_one_call(d, q, k, v)
    else:
        p = weights(d, _scores(d, q, k), dtype)
        v = v if p.shape[-1] == keys else d.let(f"{v}[..., 1:, :]")
        uses = "{p} @ {v}; " * 5 + "swap(swap({v}) @ swap({p})); {p} @ {v} + {p} @ sin({v})"
        uses += "; ({p} * expand({p} @ {v}[..., :1], {p}.shape)) @ {v}"
        out = one_of(d, uses, p=p, v=v)
    if d.chance(0.85):  # otherwise a later step may read the scores too
        del d.values[first:-1]
    if out.rank == 4 and d.chance(0.5):
        a, heads, rows, columns = out.sizes()
        out = d.let(f"reshape(permute({out}, [0, 2, 1, 3]), [{a}, {rows}, {heads} * {columns}])")
    if d.chance(0.5):
        epilogue(d, out)


def trained_attention(d):
    """With a gradient, and often with a learned bias or dropped weights."""
    d.most_elements, d.gpu_tiles, d.trains = 1 << 16, d.chance(0.5), True
    dtype, batch = d.choice(["bf16", "f16", "f32", "f64"]), d.choice([[2], [3, 2], [2, 1]])
    queries, keys, width = d.choice([5, 32, 70]), d.choice([16, 33, 70]), d.choice([16, 24, 32])
    q, k, v = (_heads(d, batch, length, width, dtype) for length in (queries, keys, keys))
    first, s = len(d.values), _scores(d, q, k)
    if d.chance(0.6):
        shape = [*d.choice([[], batch[1:]]), d.choice([queries, queries, 1]), s.shape[-1]]
        s = d.let(f"{s} + {d.input(shape, d.choice([s.dtype, s.dtype, 'f32']))}")
    p = d.let(f"softmax({s}, -1)")
    if d.chance(0.4):
        p = one_of(d, DROPOUTS, p=p, kept=d.input(p.shape, "bool"))
    d.let(f"cast({p}, {dtype}) @ {v}[..., -{p.size(-1)}:, :]")
    del d.values[first:-1]


def _heads(d, batch, length, width, dtype):
    if len(batch) == 2 and isinstance(width, int) and d.chance(0.4):
        x = d.input([batch[0], length, batch[1] * width], dtype)
        split = listed([batch[0], x.size(1), batch[1], width])
        return d.let(f"permute(reshape({x}, {split}), [0, 2, 1, 3])")
    if batch[-1:] == [2] and d.chance(0.1):
        return d.let(f"repeat({d.input([*batch[:-1], 1, length, width], dtype)}, 2, -3)")
    x = d.partner([*batch, length, width], dtype)
    views = "flip({x}, [-2]); {x} * 0.5; cat([-{x}[..., 1:], {x}[..., :1]], -1); relu({x})"
    return one_of(d, views, x=x) if d.chance(0.15) else x


def _in_one_call(d, q, k, v):
    options = f"is_causal={d.chance(0.5)}, scale={d.choice([None, 0.5])}"
    if d.chance(0.4):
        options = f"attn_mask={d.input([q.shape[-2], k.shape[-2]], d.choice(['bool', q.dtype]))}"
    return d.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {options})")


def _places(s):
    return {"i": f"arange({s.size(-2)}, {s})[:, None]", "j": f"arange({s.size(-1)}, {s})"}


def _scores(d, q, k):
    s = one_of(d, PRODUCTS, q=q, k=k)
    s = d.let(f"cast({s}, f32)") if d.chance(0.3) else s
    for _ in range(d.number(0, 2)):
        kind = d.choice(["positions", "change", "data", "positions", "bias"])
        if kind == "positions":
            s = one_of(d, MASKS, s=s, seen=one_of(d, VISIBLE, **_places(s)))
        elif kind == "data":
            s = one_of(d, MASKS, s=s, seen=steps.broadcast_partner(d, s, "bool"))
        elif kind == "bias":
            s = one_of(d, "{s} + {y}; {s} * {y}", s=s, y=steps.broadcast_partner(d, s, s.dtype))
        else:
            s = one_of(d, CHANGES, s=s, **_places(s))
    return s


def weights(d, s, dtype):
    if d.chance(0.15):
        e = d.let(f"exp({s} - {d.choice(['', 'detach'])}(amax({s}, [-1], True)))")
        p = one_of(d, "{e} / sum({e}, [-1], True); {e} / (1 + sum({e}, [-1], True)); {e}", e=e)
    else:
        softmaxes = "softmax({s}, -1); " * 12 + "softmax({s}, -2); exp(log_softmax({s}, -1))"
        p = one_of(d, softmaxes + "; exp({s} - logsumexp({s}, [-1], True))", s=s)
    if d.chance(0.3):
        kept = d.input(p.shape, "bool") if d.chance(0.6) else one_of(d, VISIBLE, **_places(p))
        others = "; where({kept}, {p}, 0.5); where({p} == {p}, {p}, 0); {p} * {p}"
        p = one_of(d, DROPOUTS + others, p=p, kept=kept)
    return d.let(f"cast({p}, {dtype})")
