"""The public names. `triweld` hands them out on first use."""

from triweld import ops, testing
from triweld.compiler import CompiledProgram, Options, compile
from triweld.frontend.backend import backend
from triweld.frontend.builder import NetBuilder, Variable
from triweld.graph.errors import DTypeError, LimitError, ParseError, ShapeError, TriweldError
from triweld.graph.interface import evaluate
from triweld.graph.nodes import Input, Literal, Node, Op, Value
from triweld.graph.ops.composite import composite
from triweld.graph.ops.group import body_of
from triweld.graph.ops.pointwise import Domain, Pointwise
from triweld.graph.parser import parse
from triweld.graph.passes.base import Pass, PassContext, graph_pass
from triweld.graph.passes.manager import PassError, PassManager, PassRecord
from triweld.graph.passes.rewriting import Capture, Pattern, RuleSet, is_number
from triweld.graph.program import Program
from triweld.graph.saving import load
from triweld.graph.types import BFloat16, Bool, Float, Int, TensorType, UInt
from triweld.runtime.checking import checked
from triweld.tools.checker import CheckResult, Speed, SubGraphChecker
from triweld.tools.explain import explain
from triweld.tools.export import export
from triweld.tools.report import Report

__all__ = [
    "BFloat16",
    "Bool",
    "Capture",
    "CheckResult",
    "CompiledProgram",
    "DTypeError",
    "Domain",
    "Float",
    "Input",
    "Int",
    "LimitError",
    "Literal",
    "NetBuilder",
    "Node",
    "Op",
    "Options",
    "ParseError",
    "Pass",
    "PassContext",
    "PassError",
    "PassManager",
    "PassRecord",
    "Pattern",
    "Pointwise",
    "Program",
    "Report",
    "RuleSet",
    "ShapeError",
    "Speed",
    "SubGraphChecker",
    "TensorType",
    "TriweldError",
    "UInt",
    "Value",
    "Variable",
    "backend",
    "body_of",
    "checked",
    "compile",
    "composite",
    "evaluate",
    "explain",
    "export",
    "graph_pass",
    "is_number",
    "load",
    "ops",
    "parse",
    "testing",
]
