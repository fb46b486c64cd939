"""Cutting a program with its gradients into a forward and a backward.

`halves` is the partitioner, and `cut` chooses what it saves. For `torch.compile`, `joint` imports
AOTAutograd's graph, and `graphs` makes of the halves the two graphs that AOTAutograd wants back.
"""
