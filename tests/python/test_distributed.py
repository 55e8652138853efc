"""Models that are sharded over two ranks. `two_ranks.py` holds the cases."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("transformers", minversion="5")

import two_ranks


@pytest.fixture(scope="module")
def outcomes(device, tmp_path_factory):
    """For each rank, each case's traceback or None. Starting a rank takes longer than its cases."""
    root = tmp_path_factory.mktemp("ranks")
    shared = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "LOCAL_RANK": "0"}
    ranks = [
        subprocess.Popen(
            [sys.executable, two_ranks.__file__, rank, device, root],
            env=os.environ | shared | {"RANK": rank, "WORLD_SIZE": "2"},
        )
        for rank in "01"
    ]
    try:
        for process in ranks:
            process.wait(600)
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((root / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("case", two_ranks.CASES)
def test_on_two_ranks(device, outcomes, case):
    if not two_ranks.can_run(case, device):
        pytest.skip("gloo cannot gather on a GPU")
    if failures := [text for rank in outcomes if (text := rank.get(case, "the rank ended early"))]:
        pytest.fail("\n".join(failures), pytrace=False)
