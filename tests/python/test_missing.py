"""What is missing, to build or to import, is named with the command that installs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="there is no cmake")


def failure(*command, **variables):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode != 0
    return result.stderr


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """One folder for all, so that the compiler is examined once."""
    return tmp_path_factory.mktemp("build")


@needs_cmake
@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("OpenMP", "libomp-dev"),
        ("hwy", "libhwy-dev"),
        ("nlohmann_json", "nlohmann-json3-dev"),
        ("CLI11", "libcli11-dev"),
        ("Python", "python3-dev"),
    ],
)
def test_a_package_that_the_build_lacks(build, name, package):
    options = ["-UCMAKE_DISABLE_FIND_*", f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON"]
    options += ["-DSIEVELET_CUDA=OFF", "-DSIEVELET_PYTHON=ON"]
    # Git then refuses to download, as it would fail to without a network.
    message = failure("cmake", "-S", ROOT, "-B", build, *options, GIT_ALLOW_PROTOCOL="file")
    assert f"sudo apt-get install {package}" in message


def toolkit(folder, release):
    (nvcc := folder / "bin" / "nvcc").parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.89\n")
    nvcc.chmod(0o755)
    return nvcc


@needs_cmake
def test_an_old_nvcc_that_is_asked_for(build, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDACXX", raising=False)
    options = ["-UCMAKE_DISABLE_FIND_*", "-DSIEVELET_CUDA=ON"]
    options += [f"-DSIEVELET_NVCC={toolkit(tmp_path, 11.8)}"]
    message = failure("cmake", "-S", ROOT, "-B", build, *options)
    assert "nvcc is 11.8; expected 12.5 or later" in message
    assert "--config-settings=cmake.define.SIEVELET_CUDA=OFF" in message


@needs_cmake
@pytest.mark.parametrize(
    ("releases", "chosen"),
    [
        (("12.5", "13.0", "13.0"), 0),
        (("11.8", "12.10", "13.0"), 1),
        (("11.8", "12.0", "13.0"), 2),
        (("11.8", "12.0", "12.4"), None),
    ],
)
def test_the_first_nvcc_that_will_do_is_taken(tmp_path, releases, chosen):
    found = [toolkit(tmp_path / str(index), release) for index, release in enumerate(releases)]
    (script := tmp_path / "find.cmake").write_text(
        f'include("{ROOT}/cmake/Cuda.cmake")\n'
        "sievelet_find_nvcc()\n"
        'message(STATUS "took [${CMAKE_CUDA_COMPILER}]")\n'
    )
    result = subprocess.run(
        [shutil.which("cmake"), f"-DSIEVELET_CUDA_FOLDER={tmp_path / '1'}", "-P", script],
        env={"CUDA_HOME": str(tmp_path / "0"), "PATH": str(found[2].parent)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"took [{'' if chosen is None else found[chosen]}]" in result.stdout
    assert ("no GPU back end" in result.stderr) == (chosen is None)
    assert (f"{found[1]} is 12.0" in result.stderr) == (chosen is None)


@needs_cmake
def test_no_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    nowhere = "-DCMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH=OFF"
    assert "sudo apt-get install g++" in failure("cmake", "-S", ROOT, "-B", tmp_path, nowhere)


@pytest.mark.parametrize(
    ("module", "error", "remedy"),
    [
        (
            "sievelet._native",
            "libhwy.so.1: cannot open shared object",
            "apt-get install libhwy-dev",
        ),
        ("sievelet._native", "libgomp.so.1: cannot open shared object", "apt-get install libgomp1"),
        ("torch", "No module named 'torch'", "pip install 'sievelet[torch]'"),
        ("onnx", "No module named 'onnx'", "pip install 'sievelet[onnx]'"),
    ],
)
def test_a_library_that_an_import_lacks(module, error, remedy):
    script = f"""
import sys
class Absent:
    def find_spec(self, name, *rest):
        if name == {module!r}:
            raise ImportError({error!r})
sys.meta_path.insert(0, Absent())
import sievelet
sievelet.from_onnx('a') if {module!r} == 'onnx' else sievelet.torch
"""
    assert remedy in failure(sys.executable, "-c", script).splitlines()[-1]
