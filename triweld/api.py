"""The public names. `triweld` hands them out on first use."""

from triweld import ops
from triweld.compiler import CompiledProgram, Options, compile
from triweld.frontend.backend import backend
from triweld.frontend.builder import NetBuilder, Variable
from triweld.graph.errors import DTypeError, ParseError, ShapeError, TriweldError
from triweld.graph.interface import evaluate
from triweld.graph.nodes import Node, Op, Value
from triweld.graph.ops.composite import composite
from triweld.graph.ops.pointwise import Domain, Pointwise
from triweld.graph.parser import parse
from triweld.graph.passes.manager import Pass, PassContext, PassError, PassManager, graph_pass
from triweld.graph.passes.rewriting import Capture, Pattern, RuleSet
from triweld.graph.program import Program
from triweld.graph.types import BFloat16, Bool, Float, Int, TensorType, UInt
from triweld.tools.checker import SubGraphChecker
from triweld.tools.explain import explain
from triweld.tools.report import Report

__all__ = [
    "BFloat16",
    "Bool",
    "Capture",
    "CompiledProgram",
    "DTypeError",
    "Domain",
    "Float",
    "Int",
    "NetBuilder",
    "Node",
    "Op",
    "Options",
    "ParseError",
    "Pass",
    "PassContext",
    "PassError",
    "PassManager",
    "Pattern",
    "Pointwise",
    "Program",
    "Report",
    "RuleSet",
    "ShapeError",
    "SubGraphChecker",
    "TensorType",
    "TriweldError",
    "UInt",
    "Value",
    "Variable",
    "backend",
    "compile",
    "composite",
    "evaluate",
    "explain",
    "graph_pass",
    "ops",
    "parse",
]
