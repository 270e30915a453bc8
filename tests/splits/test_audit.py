from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from osrbench.splits import audit, make_split
from osrbench.tasks import TASKS
from tests.helpers.commands import invoke_cli, run_cli
from tests.helpers.files import write_class_directories


def get_faults(split, **options):
    return " ".join(finding.message for finding in audit(split, **options) if finding.status == "FAULT")


def duplicate_sample(split, source_subset, target_subset, is_known):
    """Return the split with one sample of `source_subset` also listed in `target_subset`."""
    rows = split.subset(source_subset)
    row = rows[rows["class_id"].isin(split.class_ids("known")) == is_known][:1].assign(subset=target_subset)
    return replace(split, samples=pd.concat([split.samples, row], ignore_index=True))


@pytest.mark.parametrize("task", TASKS)
def test_audit_of_valid_split_has_no_fault(task):
    assert get_faults(make_split("digits", task)) == ""


@pytest.mark.parametrize(
    ("task", "duplication", "message"),
    [
        ("osr", ("test", "labelled", True), "labelled and test share 1 id"),
        ("osr", ("val", "labelled", True), "labelled and val share 1 id"),
        ("ossl", ("test", "unlabelled", False), "unlabelled and test share 1 id"),
        ("ossl", ("unlabelled", "labelled", False), "labelled, but not of a known class"),
        ("ossl", ("unlabelled", "val", False), "in val, but of a class that is unknown in test"),
        ("ncd", ("labelled", "unlabelled", True), "which this task does not allow"),
        ("ncd", ("test", "test", True), "listed twice"),
    ],
)
def test_audit_detects_sample_in_wrong_subset(task, duplication, message):
    assert message in get_faults(duplicate_sample(make_split("digits", task), *duplication), images=False)


def test_audit_detects_wrong_hop():
    split = make_split("digits", "osr")
    classes = split.classes.assign(hop=split.classes["hop"].replace(2, 1))
    assert "wrong for 2 classes" in get_faults(replace(split, classes=classes))


def test_audit_command_fails_for_edited_split():
    make_split("inat2021", taxon="birds").save("split")
    path = Path("split/classes.csv")
    path.write_text(path.read_text().replace("\n0,unknown,6", "\n0,unknown,5"))
    result = invoke_cli("audit", "split")
    assert result.exit_code == 1
    assert result.stdout.splitlines()[0] == "FAULT      The content does not match its hash."


def test_audit_reports_omitted_plants_as_inherited():
    run_cli("make-splits", "inat2021", "--taxon", "birds", "--out", "split")
    assert "inherited  The published lists omit 5 species (7421, 8479, 9313" in run_cli("audit", "split").stdout


@pytest.fixture
def folder_split():
    write_class_directories("photos", "abc")
    return make_split("folder", data="photos")


def test_audit_detects_identical_pixels_in_different_files(folder_split):
    labelled_id, test_id = (folder_split.subset(subset)["id"][0] for subset in ("labelled", "test"))
    with Image.open(Path("photos", test_id)) as image:
        image.save(Path("photos", labelled_id), "BMP")
    assert f"labelled and test share 1 identical image (first: {labelled_id} and {test_id})" in get_faults(folder_split)


def test_audit_detects_missing_image(folder_split):
    sample_id = folder_split.subset("test")["id"][1]
    Path("photos", sample_id).unlink()
    assert f"1 image missing or unreadable: {sample_id}" in get_faults(folder_split)


def test_audit_detects_group_spanning_subsets():
    split = make_split("digits", "ncd")
    samples = split.samples.assign(group=split.samples["position"] % 2)
    assert "share 2 groups" in get_faults(replace(split, samples=samples))


def test_audit_reports_cifar100_duplicates_as_inherited(cifar_directory):
    findings = dict(audit(make_split("cifar100", data=cifar_directory)))
    assert "FAULT" not in findings
    assert "unlabelled and test share 10 identical images" in findings["inherited"]
