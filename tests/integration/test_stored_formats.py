"""Files as each released format version wrote them. Every later release must open them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from osrbench import leaderboard
from osrbench.evaluation import Record, compare, evaluate
from osrbench.evaluation.migrations import migrate_settings
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.features.exported_model import read_exported_model
from osrbench.leaderboard.submission import Submission
from osrbench.splits import Split, get_protocol
from osrbench.training.checkpoint import load_checkpoint, resume_trainer
from osrbench.training.recipes.base import select_recipe
from osrbench.training.run_lock import RunLock
from tests.helpers.environment import REPOSITORY, TESTS_DIRECTORY
from tests.helpers.outputs import DIGITS_PROTOCOL
from tests.helpers.training import make_trainer_without_batch_norm

STORED_DIRECTORY = TESTS_DIRECTORY / "stored"


@pytest.fixture(params=sorted(STORED_DIRECTORY.glob("version-*")), ids=lambda path: path.name)
def stored(request):
    return request.param


def test_stored_split_loads(stored):
    split = Split.load(stored / "run/seed-0/split")
    assert split.hash == "7f2303556ad0dc766559969dd8c47b31c949f702a50f9f4f1a655ea235ade5f5"
    assert split.counts()["samples"] == {"labelled": 30, "unlabelled": 1297, "test": 500}


def test_stored_outputs_reproduce_stored_record(stored):
    record = Record.load(stored / "run")
    reproduced = evaluate(stored / "outputs.parquet", protocol=DIGITS_PROTOCOL, rules="msp", out="reproduced")
    for metric in ("auroc", "balanced_accuracy", "closed_set_accuracy"):
        assert reproduced.value(metric) == pytest.approx(record.value(metric))
    assert {row.difference for row in compare(stored / "run", "reproduced").rows} == {0}


def test_stored_table_is_shown(stored):
    assert "Stored" in leaderboard.show(DIGITS_PROTOCOL, stored / "leaderboards")


def test_stored_submission_verifies_and_equals_its_resubmitted_run(stored):
    shutil.copytree(stored / "leaderboards", "leaderboards")
    leaderboard.build()
    leaderboard.submit(stored / "run", "Stored")
    assert leaderboard.verify() == 1


def test_stored_job_is_recognized(stored):
    shutil.copytree(stored / "stopped", "stopped")
    content = json.loads(Path("stopped/job.json").read_text())
    lock = RunLock(RunDirectory(Path("stopped")), migrate_settings(content["job"], content["format_version"]))
    assert lock.acquire() is None
    lock.release()


def test_stored_checkpoint_resumes(stored):
    path = stored / "stopped/checkpoints/seed-0.pt"
    trainer = make_trainer_without_batch_norm("ggr", {"base": "fixmatch", "mode": "csr"})
    resume_trainer(trainer, path)
    torch.testing.assert_close(trainer.state_dict(), load_checkpoint(path), rtol=0, atol=0)
    assert trainer.global_step == 2
    trainer.fit()
    assert trainer.global_step == 4


def test_stored_model_gives_its_logits():
    model = read_exported_model(STORED_DIRECTORY / "version-2/model.safetensors")
    logits = model(model.description.transform(Image.new("L", (8, 8), 128))[None])
    assert logits[0].tolist() == pytest.approx([0.9478, -0.4254, 0.3199, 0.8029, -0.3439, -1.3014], abs=1e-4)


def test_version_1_inputs_migrate_to_current_recipes():
    """The committed version 1 submissions describe their inputs by a Python repr."""
    checked_count = 0
    for path in sorted(REPOSITORY.glob("leaderboards/submissions/*/*/submission.json")):
        content = json.loads(path.read_text())
        if content["format_version"] == 1:
            protocol = get_protocol(content["protocol"])
            _, recipe = select_recipe(protocol.task_spec, protocol.source, content["budget"])
            expected = json.loads(json.dumps(recipe.with_backbone().inputs.to_dict()))
            assert Submission.load(path.parent).settings["inputs"] == expected, path
            checked_count += 1
    assert checked_count


def test_version_1_inputs_are_never_evaluated():
    with pytest.raises(KeyError):
        migrate_settings({"inputs": "open('created', 'w')"}, 1)
    assert not Path("created").exists()
