"""From a program to plans: the passes, the stage that chooses, and the dispatch of calls."""

from triweld.compiler.options import Options
from triweld.compiler.pipeline import Pipeline
from triweld.compiler.program import CompiledProgram, compile

__all__ = ["CompiledProgram", "Options", "Pipeline", "compile"]
