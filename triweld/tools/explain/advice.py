"""What a user can do about each reason for a boundary between two launches."""

from __future__ import annotations

import re
from collections.abc import Iterable

# By a pattern that the reason holds. The first that matches counts.
_ADVICE = {
    "fusion is turned off": "leave out fuse=False",
    "Dynamo leaves it out|forward graph starts": (
        "remove the graph break ahead of it; fullgraph=True makes torch.compile point to it"
    ),
    "backward graph starts": "with builder.grad, both halves are one program and fuse",
    "torch runs cublas": 'gemm="triton" makes it a kernel, with the ops after it',
    r"torch runs \S*conv": 'convolution="triton" makes it a kernel, with the ops after it',
    r"torch runs \S*attention": 'attention="kernel" makes it a kernel of Triweld\'s',
    "torch runs seed": "eval() turns dropout off, and with it the draw of a seed",
    "torch runs": "write it in ops that have kernels, or define it with tw.composite",
    "attention is not one kernel": "use its weights only to multiply the values",
    "attention kernel (needs|leaves)": "write it as a scale, a mask or an op on the scores",
    "overwritten|update in place": "return a new tensor in place of updating the input",
    "a GEMM loads its operands": "put a scale or shift after it",
    "needs whole rows": "reduce ahead of the product, or reduce the result only to a sum or a loss",
    "partial results": "reduce over a shorter axis, which is not split among programs",
    "scatter": "where it can be, write it as a gather or a where, which fuse",
    "a gather may read": "gather first, and compute on what was gathered",
    "other indices|different loops": "give both the same axes; transpose or slice ahead of them",
    "too many indices|recomputing costs": "read it at fewer places",
    "stored anyway": "do not return it, or keep it for the backward, unless you need it",
    "buffer of its own": "leave out the clone or contiguous that asks for one",
    "ready only after": "move the ops that need both after them, into one expression",
    "as many ops": "shorten the chain of ops, or of reshapes and transposes",
    "(needs|leaves) it in memory": "move the ops around it to one side, where they fuse together",
    "came with these groups": "compile the program before it is grouped",
    "reads nothing from earlier": "stack like tensors, so that one op does them all",
}


def cause_of(reason: str) -> str:
    """A reason without the launch that it names."""
    return re.sub(r"^after \S+: ", "", reason)


def advice_for(reasons: Iterable[str]) -> dict[str, str]:
    """For each distinct cause."""
    causes = dict.fromkeys(map(cause_of, reasons))
    found = {x: next((y for key, y in _ADVICE.items() if re.search(key, x)), "") for x in causes}
    return {cause: advice for cause, advice in found.items() if advice}
