"""The ops that need no target. `triweld.ops` hands out the public ones by name."""
