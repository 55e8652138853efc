"""The public Python names and command-line flags, as the lines of tests/fixtures/surface.txt.

Run this file to add what is new to that listing. It never takes a promise away.
"""

import dataclasses
import functools
import inspect
import re
import subprocess
import sys
from pathlib import Path

import sievelet as sv
from sievelet._values import Value
from sievelet.torch._gradual import Pruning
from sievelet.torch._report import Report, Row

LISTING = Path(__file__).resolve().parents[1] / "fixtures" / "surface.txt"
HEADER = """\
# What every later release keeps: names, parameters and defaults, commands, flags and choices.
# `python tests/python/surface.py` adds what is new. Classes in <> are returned, but not named.
"""
RETURNED = {"<value>": Value, "<report>": Report, "<row>": Row, "<pruning>": Pruning}
PROTOCOLS = re.compile(r"__(r?(add|sub|mul|truediv)|neg|len|iter|getitem|contains|deepcopy)__")


def parameters(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("sievelet")]
    names = {member for base in ours for member in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for member in sorted(names):
        if PROTOCOLS.fullmatch(member):
            yield f"{name}.{member}"
        elif not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}{parameters(value) if callable(value) else ''}"


def python_lines():
    yield "sievelet.__version__"
    for module in (sv, sv.torch):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            made_by_functions = value in (sv.Weight, sv.Matrix)
            yield name if made_by_functions else name + parameters(value)
            if inspect.isclass(value):
                yield from members(name, value)
    for name, kind in RETURNED.items():
        yield from members(name, kind)


def command_lines(program, *words):
    path = Path(sv.__file__).parent / "bin" / program
    text = subprocess.check_output([path, *words, "--help"], text=True)
    command = " ".join(["$", program, *words])
    usage = re.search(r"\[OPTIONS\](.*)", text)[1]
    positionals = [word for word in usage.split() if "SUBCOMMAND" not in word]
    yield command
    for index, positional in enumerate(positionals):
        yield f"{command}, argument {index + 1}: {positional}"
    for flags, kind in re.findall(r"^ +(-[-\w]+(?:, *-[-\w]+)*) ?(\S*)", text, re.MULTILINE):
        choices = re.search(r"\{(.*)\}", kind)
        for flag in re.split(", *", flags):
            if flag not in ("-h", "--help"):
                yield f"{command} {flag}"
                yield from (
                    f"{command} {flag} {c}" for c in (choices[1].split(",") if choices else ())
                )
    subcommands = re.split("subcommands:", text, flags=re.IGNORECASE)[1:]
    for subcommand in re.findall(r"^  (\w+)", "".join(subcommands), re.MULTILINE):
        yield from command_lines(program, *words, subcommand)


@functools.cache
def current():
    return [*python_lines(), *command_lines("sievelet"), *command_lines("benchmark_spmm")]


def promised():
    return [line for line in LISTING.read_text().splitlines() if not line.startswith("#")]


def _still_means(new, old):
    """A required parameter may gain a default, since every old call passes it."""
    return new == (old.replace(default=new.default) if old.default is old.empty else old)


def keeps(new, old):
    """Whether every use of the line `old` still means the same under the line `new`."""
    if "(" not in old or new.partition("(")[0] != old.partition("(")[0]:
        return new == old
    before, after = (
        inspect.signature(eval(f"lambda {line.partition('(')[2][:-1]}: None")).parameters
        for line in (old, new)
    )
    positional = [name for name, p in before.items() if p.kind <= p.VAR_POSITIONAL]
    added = [p for name, p in after.items() if name not in before]
    return (
        list(after)[: len(positional)] == positional
        and all(name in after and _still_means(after[name], p) for name, p in before.items())
        and all(p.default is not p.empty or str(p).startswith("*") for p in added)
    )


def broken():
    return [old for old in promised() if not any(keeps(new, old) for new in current())]


if __name__ == "__main__":
    if broken():
        sys.exit("\n".join(["These promises are broken:", *broken()]))
    LISTING.write_text(HEADER + "\n".join(current()) + "\n")
