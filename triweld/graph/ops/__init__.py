"""Every op that Triweld defines. `triweld.ops` gathers them under their names."""
