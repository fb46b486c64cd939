"""PTX text as functions and their instructions."""

import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple

TYPE = re.compile(r"pred|[bsu](8|16|32|64)|b?f16(x2)?|t?f32|f64|[su]16x2|e(4m3|5m2)(x2)?")
_FUNCTION = re.compile(
    r"\.(?:entry|func)\s+(?:\((?P<results>[^)]*)\)\s*)?(?P<name>[\w$]+)\s*\((?P<parameters>[^)]*)\)"
    r"(?P<directives>[^{;]*)\{(?P<body>.*?)\n\}\s*?\n(?=\s*(?:\.(?:func|visible|weak|file|section)|$))",
    re.DOTALL,
)
_GLOBAL = re.compile(r"\.(?:global|const) \.align \d+ \.b8 (\S+?)\[(\d+)\](?: = \{(.*?)\})?;")
# A statement may hold the braces of vectors. Any other brace opens or closes a scope.
_PIECE = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]*);)")
_VARIABLE = re.compile(
    r"\.[bsuf](\d+)\s+(?:\.ptr.*\s)?(?:\.align \d+\s+)?([\w$]+)(?:\[(\d+)\])?\s*$"
)


class Address(NamedTuple):
    base: str | int
    offset: int = 0
    coordinates: tuple = ()  # of a box in a tensor


@dataclass(eq=False)
class Instruction:
    """An operand is a name, a number, an `Address`, or a tuple of operands."""

    text: str
    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]
    operands: list

    @property
    def type(self):
        return self.types[-1]

    def one_of(self, *choices):
        """The modifier among these that it has, if any."""
        return next((each for each in self.modifiers if each in choices), None)


@dataclass
class Function:
    parameters: list[str]
    results: list[str]
    code: list[Instruction] = field(default_factory=list)
    register_bits: dict[str, int] = field(default_factory=dict)  # by name, or by prefix
    variables: dict[str, int] = field(default_factory=dict)  # bytes of each `.param`


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    entry: str = ""
    threads: int = 0
    globals: dict[str, bytes] = field(default_factory=dict)
    local_offsets: dict[str, int] = field(default_factory=dict)
    local_bytes: int = 0


def parse(ptx):
    text = re.sub(r"//.*|^\s*\.(loc|pragma)\s.*", "", ptx, flags=re.MULTILINE)
    module = Module()
    for name, size, items in _GLOBAL.findall(text):
        given = bytes(map(int, items.split(","))) if items else b""
        module.globals[name] = given.ljust(int(size), b"\0")
    for found in _FUNCTION.finditer(text):
        parameters, results = (_variables(found[part] or "") for part in ("parameters", "results"))
        function = Function(list(parameters), list(results), variables=parameters | results)
        _parse_body(found["body"], function, module)
        module.functions[found["name"]] = function
        if threads := re.search(r"\.reqntid (\d+)", found["directives"]):
            module.entry, module.threads = found["name"], int(threads[1])
    return module


def _variables(declarations):
    found = (_VARIABLE.search(each) for each in declarations.split(",") if each.strip())
    return {x[2]: int(x[1]) // 8 * int(x[3] or 1) for x in found}


def _parse_body(body, function, module):
    scopes, branches = [{}], []  # inline assembly uses the same label in many scopes
    tables = {}
    for piece in _PIECE.finditer(body):
        statement = " ".join((piece["statement"] or "").split())
        if piece["brace"]:
            scopes = [*scopes, {}] if piece["brace"] == "{" else scopes[:-1]
        elif piece["label"]:
            scopes[-1][piece["label"]] = len(function.code)
        elif statement.startswith(".branchtargets"):  # a table, named by the label before it
            table = statement.removeprefix(".branchtargets").replace(" ", "").split(",")
            tables[next(reversed(scopes[-1]))] = table
        elif statement.startswith("."):
            _declare(statement, function, module)
        elif statement:
            function.code.append(instruction := _instruction(statement))
            if instruction.opcode in ("bra", "brx"):
                branches.append((instruction, scopes))
    for branch, visible in branches:
        *index, label = branch.operands
        positions = ChainMap(*reversed(visible))
        branch.operands = [*index, *(positions[x] for x in tables.get(label, [label]))]


def _declare(statement, function, module):
    if registers := re.fullmatch(r"\.reg ?\.(?:pred|b?[bsuf](\d+)(x2)?) (.*)", statement):
        bits = int(registers[1] or 1) * (2 if registers[2] else 1)
        for name in registers[3].split(","):
            function.register_bits[name.strip().partition("<")[0]] = bits
    elif statement.startswith(".local"):
        ((name, size),) = _variables(statement).items()
        module.local_offsets[name] = module.local_bytes
        module.local_bytes += -(-size // 16) * 16
    elif statement.startswith(".param"):
        for name, size in _variables(statement).items():
            function.variables[name] = max(size, function.variables.get(name, 0))
    else:
        raise NotImplementedError(f"the simulator does not know the directive {statement}")


def _instruction(text):
    guard, name, rest = re.fullmatch(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
    opcode, *suffixes = name.split(".")
    types = tuple(filter(TYPE.fullmatch, suffixes))
    modifiers = tuple(suffix for suffix in suffixes if suffix not in types)
    return Instruction(text, guard, opcode, modifiers, types, list(map(_operand, _split(rest))))


def _split(text):
    """At the commas outside brackets."""
    return [x.strip() for x in re.findall(r"(?:\[.*?\]|\{.*?\}|\(.*?\)|[^,])+", text) if x.strip()]


def _operand(text):
    if text[0] in "{(":
        return tuple(map(_operand, _split(text[1:-1])))
    if text[0] == "[":
        start, *coordinates = _split(text[1:-1])
        base, _, offset = start.partition("+")
        return Address(_operand(base.strip()), int(offset or 0), *map(_operand, coordinates))
    if "|" in text:
        return tuple(part.strip() for part in text.split("|"))
    if re.fullmatch(r"0[fFdD][0-9A-Fa-f]{8,16}", text):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) if re.match(r"-?\d", text) else text
