import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.helpers.environment import REPOSITORY
from tests.helpers.files import write_class_directories
from tests.helpers.torchrun_worker import DISTRIBUTED_CASES, load_image_batch
from tests.helpers.training import train_without_batch_norm

TORCHRUN = [
    sys.executable,
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


def test_two_processes_match_one_process():
    write_class_directories("photos", "a", 5)
    command = [*TORCHRUN, "-m", "tests.helpers.torchrun_worker"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(REPOSITORY)})
    results = torch.load("0.pt")
    torch.testing.assert_close(results, torch.load("1.pt"), rtol=0, atol=0)
    expected = {name: train_without_batch_norm(*case) for name, case in DISTRIBUTED_CASES.items()}
    torch.testing.assert_close({name: results[name] for name in expected}, expected, rtol=1e-3, atol=2e-5)
    assert results["rectified_gradient"].tolist() == [0.75, 1.25]
    assert torch.equal(results["images"], load_image_batch(Path("photos")))


def test_eval_under_torchrun_writes_one_run():
    record = json.loads(subprocess.check_output([*TORCHRUN, "-m", "osrbench", "eval", "--method", "ggr", "--json"]))
    assert "in 2 processes" in record["device"]
    assert next(row["value"] for row in record["results"] if row["metric"] == "closed_set_accuracy") > 0.9
    assert len(list(Path("runs").iterdir())) == 1
