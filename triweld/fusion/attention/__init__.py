"""FlashAttention, found by its structure: kernels that compute tiles of scores and store none.

There is no attention op. `analysis` finds each softmax of a GEMM, `regions` proposes `candidates`
for what reads its weights, and `legality` proves each of them right. `gradients` rewrites the
backward, and `block_mask` finds the blocks that a mask rules out.
"""
