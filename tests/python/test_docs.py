"""The manual's Python examples and commands run, its C++ compiles, and its links lead somewhere.

scripts/check-packages tries the rest: the ways to install, and the lines for CMake.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import sievelet as sv

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_examples_run(page):
    """A page's examples share their names."""
    names = {}
    for example in blocks(page, "python"):
        exec(compile(example, page.name, "exec"), names)
    assert "sv" in names


#: What the C++ examples take to be at hand.
SURROUNDINGS = """
#include <sievelet/sievelet.hpp>
extern sievelet::View values, scales, bias, skip, x, y, largest_x;
extern sievelet::View anchors, deltas, logits, boxes, scores, classes, indices, count;
extern std::vector<sievelet::View> inputs, largest_inputs, outputs;
extern sievelet::Weight w, up, down;
extern sievelet::Device device;
extern void* stream;
extern std::byte* scratch;
"""


def test_cpp_examples_compile():
    examples = [example for page in PAGES for example in blocks(page, "cpp")]
    assert examples
    functions = "".join(f"void example_{i}() {{\n{text}}}\n" for i, text in enumerate(examples))
    command = [
        os.environ.get("CXX", "g++"),
        "-std=c++20",
        "-fsyntax-only",
        "-Iinclude",
        "-xc++",
        "-",
    ]
    subprocess.run(command, input=SURROUNDINGS + functions, text=True, cwd=ROOT, check=True)


def commands(page):
    """Those in shell blocks, and those that head a table's rows."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    lines += re.findall(r"^\| `(sievelet [^`]*)`", page.read_text(), re.MULTILINE)
    words = [shlex.split(re.sub(r"\[.*?\]", "", line), comments=True) for line in lines]
    return [each for each in words if each and each[0] in ("sievelet", "benchmark_spmm")]


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands_run(page, rng, tmp_path):
    square = rng.standard_normal((32, 32), np.float32)
    np.save(tmp_path / "x.npy", square)
    (tmp_path / "boxes.csv").write_text("0,0,4,4,0.5\n0,0,4,5,0.9\n")
    for name in ("w.smtx", "pattern.smtx"):
        (tmp_path / name).write_text("2, 32, 3\n0 2 3\n1 31 7\n")
    model = tmp_path / "model.safetensors"
    for program, *arguments in commands(page):
        if arguments[0] == "prune":
            safetensors.numpy.save_file({"fc.weight": square}, model)
        else:
            sv.save(model, sv.pack(square))
        if arguments[0] == "bench":  # which test_commands.py takes the time to run
            arguments.append("--help")
        path = Path(sv.__file__).parent / "bin" / program
        subprocess.run([path, *arguments], cwd=tmp_path, check=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
