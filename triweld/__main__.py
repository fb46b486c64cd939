"""The `triweld` command. Nothing here imports torch, so that help and usage errors are quick."""

from __future__ import annotations

import argparse
import ast
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from triweld.support.errors import TriweldError
from triweld.support.version import VERSION

_BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 for a check that fails, or 2 for input that cannot be used."""
    given = build_parser().parse_args(arguments)
    try:
        if "file" in given:
            importlib.import_module("triweld.api")  # a file may name any op or pass
        status = pkgutil.resolve_name(f"triweld.tools.cli.{given.handler}")(given)
        sys.stdout.flush()
    except TriweldError as error:
        error.line = None  # the caller is only the launcher of this command
        print(f"triweld: error: {error}", file=sys.stderr)
        return _BAD_INPUT
    except RuntimeError as error:
        if "allocate" not in str(error):  # torch has no class for a CPU that is out of memory
            raise
        print(f"triweld: error: there is not enough memory: {error}", file=sys.stderr)
        return _BAD_INPUT
    except BrokenPipeError:  # the reader has gone, and Python would flush once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except OSError as error:  # standard output is on a full disk, for one
        print(f"triweld: error: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="triweld", description="Compile tensor programs to Triton kernels."
    )
    parser.add_argument("--version", action="version", version=f"triweld {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, handler: str, purpose: str, *shared: Any) -> Any:
        added = commands.add_parser(name, help=purpose, description=purpose, parents=shared)
        added.set_defaults(handler=handler)
        return added.add_argument

    reading, running = _reading_flags(), _running_flags()
    add = command("explain", "commands:explain", "show the kernels that would run", reading)
    add("--source", action="store_true", help="also print the generated code")
    add("--measure", action="store_true", help="run the plan here, and time each launch")
    add("--html", metavar="PAGE", help="also save the report as one HTML file")

    command("check", "commands:check", "compare the results with eager's", reading, running)

    add = command("bench", "commands:bench", "check, then time against eager", reading, running)
    add("--repeats", type=int, default=10, metavar="N", help="timed calls of each (default: 10)")

    add = command("opt", "commands:opt", "run named passes and print the result", reading)
    add("-p", "--passes", type=_names, action="extend", default=[], metavar="A,B", help="in order")
    add("--save", metavar="FILE", help="write the result as a saved program, instead of printing")

    add = command("export", "commands:export", "write a module that needs no Triweld", reading)
    add("module", metavar="MODULE.py", help="the file to write; its tensors go beside it")
    add("--cpu", action="append", metavar="MARCH", help="a CPU to hold machine code for")

    add = command("cache", "commands:cache", "show the disk cache's folder and size, or clear it")
    add("action", nargs="?", choices=["clear"], help="remove every entry")

    purpose = "measure this machine's rates, for the time model of later plans"
    add = command("calibrate", "commands:calibrate", purpose)
    add("--device", help="what to measure (default: cuda if there is a GPU, or else cpu)")

    command("doctor", "doctor:doctor", "say what will be used on this machine, and what is missing")
    return parser


def _reading_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)

    def repeated(*flags: str, metavar: str, help: str, **settings: Any) -> None:
        help = f"{help}; may be repeated"
        parser.add_argument(
            *flags, action="append", default=[], metavar=metavar, help=help, **settings
        )

    kinds = (
        "a saved program, a text program (- for standard input), a torch.export archive (.pt2), "
        "or a function or module as file.py:name"
    )
    parser.add_argument("file", metavar="FILE", help=kinds)
    parser.add_argument(
        "--target", metavar="CHIP", help="what to plan for: cpu, or a GPU like sm_90"
    )
    parser.add_argument("--train", action="store_true", help="add a model's backward")
    repeated("--input", metavar="TYPE", help="an input for file.py:name, such as f32[8,16]")
    repeated("--size", type=_size, metavar="NAME=N", help="the value of a named size")
    repeated("-O", "--option", type=_option, metavar="NAME=VALUE", help="a compiler option")
    repeated("--import", dest="modules", metavar="MODULE", help="defines your own ops or passes")
    repeated("--allow", metavar="NAMESPACE", help="operators besides ATen's that FILE may call")
    return parser


def _running_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    add = parser.add_argument
    add("--device", help="where to run (default: cuda if there is a GPU, or else cpu)")
    add("--seed", type=_count, default=0, metavar="N", help="for the inputs that are drawn")
    add("--rtol", type=float, metavar="X", help="relative tolerance (default: by dtype)")
    add("--atol", type=float, metavar="X", help="absolute tolerance (default: by dtype)")
    return parser


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected an integer from 0 to 2**63 - 1, not {text!r}")
    return int(text)


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"write a size like batch=32, not {text!r}")
    return name, _count(value)


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write an option like fuse=False, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, _names(value) if name == "passes" else value


if __name__ == "__main__":
    sys.exit(main())
