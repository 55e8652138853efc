"""The build chooses which GPUs get machine code."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="there is no cmake")

OLD_NVCC = "sm_70 sm_75 sm_80 sm_86 sm_87 sm_89 sm_90"
NEW_NVCC = f"{OLD_NVCC} sm_100 sm_120"
NO_DRIVER = "echo NVIDIA-SMI 580.8 has failed; exit 9"


def choose(folder, asked, nvcc, nvidia_smi):
    for name, command in {"nvcc": f"printf '%s\\n' {nvcc}", "nvidia-smi": nvidia_smi}.items():
        if command:
            (folder / name).write_text(f"#!/bin/sh\n{command}\n")
            (folder / name).chmod(0o755)
    (script := folder / "choose.cmake").write_text(
        "cmake_minimum_required(VERSION 3.22)\n"
        f'include("{ROOT}/cmake/Architectures.cmake")\n'
        "sievelet_choose_architectures(chosen nvcc)\n"
        'message(STATUS "[${chosen}]")\n'
    )
    options = [] if asked is None else [f"-DSIEVELET_CUDA_ARCHITECTURES={asked}"]
    command = [shutil.which("cmake"), *options, "-P", script]
    return subprocess.run(command, env={"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("asked", "nvcc", "nvidia_smi", "chosen"),
    [
        (None, NEW_NVCC, None, "80;90"),
        (None, NEW_NVCC, "echo 12.0", "80;90;120"),
        ("all", NEW_NVCC, None, "80;86;89;90;100;120"),
        ("89", OLD_NVCC, "echo 9.0", "89"),
        ("native", NEW_NVCC, None, ""),
        ("native", NEW_NVCC, NO_DRIVER, ""),
        ("native", NEW_NVCC, "echo 7.5", ""),
        ("native", NEW_NVCC, "echo 10.0; echo 7.0; echo 8.6; echo 8.6", "86;100"),
        ("native", OLD_NVCC, "echo 12.0", "80"),
    ],
)
def test_what_is_chosen(tmp_path, asked, nvcc, nvidia_smi, chosen):
    assert choose(tmp_path, asked, nvcc, nvidia_smi).stdout == f"-- [{chosen}]\n"


@pytest.mark.parametrize(("asked", "named"), [("all", "100"), ("75", "75"), ("8.6", "8.6")])
def test_what_nvcc_cannot_build_is_refused(tmp_path, asked, named):
    result = choose(tmp_path, asked, OLD_NVCC, None)
    assert result.returncode != 0
    message = " ".join(result.stderr.split())
    assert f"asks for {named}; expected native" in message
    assert "80, 86, 87, 89, 90" in message
