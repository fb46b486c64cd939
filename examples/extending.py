"""Extending Triweld from outside: an op, a rewrite rule, and a pass with an analysis."""

import torch

import triweld as tw
from triweld import Capture, Pattern, Value, ops

# An op. Its definition is also its verifier: it runs whenever the op is applied or parsed.


def softcap_gradient(dy: Value, y: Value, x: Value, *, limit: float) -> Value:
    """From the result, so that the backward needs no second tanh."""
    return dy * (1 - ops.square(y / limit))


@tw.composite("acme.softcap", gradient=softcap_gradient)
def softcap(x: Value, *, limit: float) -> Value:
    """Squeeze `x` smoothly into (-limit, limit)."""
    if not x.dtype.is_floating_point:
        raise tw.DTypeError(f"softcap takes floats, not {x.type}")
    if not limit > 0:
        raise tw.TriweldError(f"softcap needs a positive limit, not {limit}")
    return limit * ops.tanh(x / limit)


# A rule, which finds the op where it is written out.

X, LIMIT = Capture("x"), Capture("limit")
SQUEEZED = Pattern("tanh", Pattern("divide", X, LIMIT), only_use=True)

find_softcaps = tw.RuleSet("acme_find_softcaps")


def means_the_same(x: Value, limit: Value) -> bool:
    # In 16 bits the three ops round three times, and the composite only once.
    is_wide = x.dtype in (torch.float32, torch.float64)
    return is_wide and isinstance(limit, tw.Literal) and isinstance(limit.number, float)


@find_softcaps.rule(Pattern("multiply", SQUEEZED, LIMIT), where=means_the_same)
def form_softcap(x: Value, limit: tw.Literal) -> Value | None:
    return softcap(x, limit=limit.number) if limit.number > 0 else None


# An analysis, and a pass that asks for it.


class NeverNegative:
    """The float values of a program that have no negative element."""

    def __init__(self, program: tw.Program) -> None:
        self.values: set[Value] = set()
        for node in program:
            is_source = node.op in (ops.exp, ops.sigmoid, ops.abs)
            keeps_sign = node.op in (softcap, ops.add, ops.multiply, ops.sqrt, ops.tanh)
            follows = keeps_sign and self.values.issuperset(node.operands)
            if (is_source or follows) and node.result.dtype.is_floating_point:
                self.values.add(node.result)


def has_abs(program: tw.Program) -> bool:
    return any(node.op is ops.abs for node in program)


@tw.graph_pass(name="acme_drop_abs", level=1, applies=has_abs)
def drop_abs(program: tw.Program, context: tw.PassContext) -> tw.Program:
    known = context.analysis(NeverNegative).values

    def visit(node: tw.Node, original: tw.Node) -> Value | None:
        is_idle = node.op is ops.abs and original.operands[0] in known
        return node.operands[0] if is_idle else None

    return program.rebuild_with_originals(visit)


PASSES = ["acme_find_softcaps", "acme_drop_abs"]


def build() -> tw.Program:
    b = tw.NetBuilder("capped_scores")
    queries = b.create_input("float32", ("batch", 16), "queries")
    keys = b.parameter(torch.randn(16, 8), "keys")
    scores = b.apply(softcap, queries @ keys, limit=3.0)
    weights = b.abs(2.0 * b.tanh(b.exp(scores) / 2.0))
    return b.build([weights, b.grad(scores, queries)])


def main() -> None:
    program = build().to("cuda" if torch.cuda.is_available() else "cpu")
    manager = tw.PassManager(PASSES)
    print(manager.run(program))
    print(manager.report())
    print(tw.explain(program, passes=PASSES))

    device = program.parameters["keys"].device
    weights, gradient = tw.compile(program, passes=PASSES)(torch.randn(4, 16, device=device))
    print(f"weights {list(weights.shape)}, gradient {list(gradient.shape)}")
    print(tw.SubGraphChecker(program, options={"passes": PASSES}).check_result())


if __name__ == "__main__":
    main()
