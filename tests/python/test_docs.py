"""The manual's Python examples and commands run, its C++ compiles, and its links lead somewhere.

scripts/check-packages tries the rest: the ways to install, and the lines for CMake.
"""

import importlib
import itertools
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import reference
import sievelet as sv
from support import assert_rounded, host, on

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=name_of)


def download_models(page):
    """Ahead of the examples, so that an error of their own is never taken for a missing network."""
    code = "".join(blocks(page, "python"))
    for loader, model in re.findall(r'(Auto\w+)\.from_pretrained\("([\w-]+/[\w.-]+)"', code):
        try:
            getattr(pytest.importorskip("transformers"), loader).from_pretrained(model)
        except OSError as error:
            pytest.skip(f"{model} cannot be downloaded: {error}")


@pages_with("python")
def test_python_examples_run(page):
    """A page's examples share their names."""
    download_models(page)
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


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=name_of)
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


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    # Doxygen's pages exist only in the built manual, where MkDocs checks the links to them.
    for name, anchor in re.findall(r"\]\((?!https?:|doxygen/)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("package", ["sievelet", "sievelet.torch"])
def test_the_reference_has_every_public_name(package):
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = re.findall(rf"^::: {re.escape(package)}\.(\w+)$", text, re.MULTILINE)
    assert sorted(listed) == sorted(importlib.import_module(package).__all__)


TYPES = {"int8": ["int8", "uint8"], "16-bit": ["float16", "bfloat16"], "float32": ["float32"]}
PATTERNS = {
    "dense": {"vector": None},
    "2:4": {"pattern": "2:4"},
    "column vectors": {"vector": 32},
    "unstructured": {"vector": 1},
}


def supported_products():
    """Each type, pattern and operator in the table of support.md, and whether it is refused."""
    row = rf"^\| ({'|'.join(TYPES)}) \| (.*?) \| (.*?) \| (\w+)"
    text = (ROOT / "docs/support.md").read_text()
    for kind, patterns, operators, state in re.findall(row, text, re.MULTILINE):
        names = re.findall(r"`(\w+)`", operators)
        for case in itertools.product(TYPES[kind], patterns.split(", "), names):
            yield *case, state == "refused"


def test_the_support_table_has_each_product_once():
    dtypes = itertools.chain(*TYPES.values())
    expected = itertools.product(dtypes, PATTERNS, ["linear", "spmm", "conv2d"])
    assert sorted(case[:3] for case in supported_products()) == sorted(expected)


@pytest.mark.parametrize(("dtype", "pattern", "operator", "refused"), list(supported_products()))
def test_the_support_table_is_true(device, rng, dtype, pattern, operator, refused):
    is_quantized = "int8" in dtype
    floats = "float32" if is_quantized else dtype
    weight, x = (on(device, rng.normal(size=(rows, 128)), floats) for rows in (64, 9))
    if pattern != "dense":
        weight *= sv.prune(weight, 0.5, **PATTERNS[pattern])
    if is_quantized:
        weight, x = sv.quantize(weight, axis=0, dtype=dtype), sv.quantize(x)
    w = sv.pack(weight, **PATTERNS[pattern])

    def arranged(change):
        return sv.Quantized(change(x.values), x.scale) if is_quantized else change(x)

    product = {
        "linear": lambda **out: sv.linear(x, w, **out),
        "spmm": lambda **out: sv.spmm(w, arranged(lambda a: a.T), **out).T,
        "conv2d": lambda **out: sv.conv2d(arranged(lambda a: a[..., None, None]), w, **out),
    }[operator]
    if refused:
        with pytest.raises(ValueError, match="w is a matrix that is in column vectors, float"):
            product()
        return
    real = reference.real if is_quantized else host
    result = host(product(out_dtype="float32")).reshape(9, 64)
    assert_rounded(result, real(x) @ real(weight).T, "float32", 1e-4)
