"""The commands of the how-to pages, on synthetic inputs."""

import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from osrbench.evaluation import Record
from osrbench.splits import Split, get_protocol
from tests.helpers.commands import extract_code_blocks, run_cli, run_cli_expecting_error, run_shell
from tests.helpers.environment import REPOSITORY, skip_outside_ci

HOW_TO_DIRECTORY = REPOSITORY / "docs" / "how-to"


@pytest.fixture(autouse=True)
def unload_own_module():
    """Two pages define a module of this name."""
    yield
    sys.modules.pop("mine", None)


def run_page_commands(page_name, *training_options):
    """Run a page's commands, adding `training_options` to those that train, and return each one's output."""
    script = "".join(extract_code_blocks(HOW_TO_DIRECTORY / page_name, "sh")).replace("\\\n", " ")
    outputs = []
    for line in script.splitlines():
        program, *arguments = shlex.split(line)
        if "--method" in arguments:
            arguments += training_options
        outputs.append(
            run_cli(*arguments).stdout if program == "osrbench" and ">" not in arguments else run_shell(line)
        )
    return outputs


def write_inat_outputs():
    rng = np.random.default_rng(0)
    split = get_protocol("osr-inat2021-birds").split(0)
    hops, known_ids = split.classes["hop"].fillna(7).to_numpy(float), split.class_ids("known")
    centers = rng.normal(size=(len(hops), 16)).clip(min=0) * (4 - hops[:, None] / 2)
    weight = centers[known_ids].astype(np.float32) / 4
    bias = -np.square(centers[known_ids]).sum(1).astype(np.float32) / 8

    def make_outputs(part, class_ids):
        sample_ids = [f"{part}/{class_id:05}_Lineage/{index}.jpg" for class_id in class_ids for index in range(10)]
        features = centers[class_ids].repeat(10, 0) + rng.random((len(sample_ids), 16))
        return {"id": sample_ids, "features": features.astype(np.float32)}

    test = make_outputs("val", split.classes["id"].to_numpy())
    np.savez("test.npz", **test, logits=test["features"] @ weight.T + bias)
    np.savez("train.npz", **make_outputs("train", known_ids), weight=weight, bias=bias)


def test_your_outputs_page():
    write_inat_outputs()
    _, comparison, _, submission = run_page_commands("your-outputs.md")
    hop_table = Path("birds/report/results.tex").read_text().split("% AUROC by hop")[1].split("\n% ")[0]
    assert len(re.findall(r"[\d.]+ \{\[\}[\d.]+, [\d.]+\]", hop_table)) == 10 * 7
    assert Path("birds/report/auroc-by-hop.pdf").read_bytes().startswith(b"%PDF")
    assert "hop-7" in comparison
    assert "My ResNet-50 has no rank: needs the seeds 0 1 2" in submission


def test_new_method_page():
    (code,) = extract_code_blocks(HOW_TO_DIRECTORY / "new-method.md", "python")
    Path("mine.py").write_text(code)
    *_, against_iomatch, against_base = run_page_commands("new-method.md", "--set", "steps=40")
    assert "A: rectified (msp)\nB: iomatch (iomatch)" in against_iomatch
    assert re.search(r"balanced accuracy +(not shown to differ|. is higher)", against_base)
    record = Record.load("rectified")
    assert (record.base, record.seeds) == ("mine:Sharpened", [0, 1, 2])


def test_new_rule_page():
    (code,) = extract_code_blocks(HOW_TO_DIRECTORY / "new-rule.md", "python")
    Path("mine.py").write_text(code)
    if not shutil.which("pdflatex"):
        skip_outside_ci("needs pdflatex")
    _, search, *_, latex_log = run_page_commands("new-rule.md", "--set", "steps=40")
    assert re.search(r"Best: order=[124]\n", search)
    rules = re.findall(r"^Standard .*? & (.*?) &", Path("table.tex").read_text(), re.MULTILINE)
    assert rules == ["MaxLogit", "MSP", "KNN", "NearestMean (order=2)"]
    assert Path("paper.pdf").read_bytes().startswith(b"%PDF")
    assert "Overfull" not in latex_log


@pytest.fixture
def untrained_download(monkeypatch):
    """Replaces timm's downloads, and flag's default model, with an untrained ResNet-18."""
    monkeypatch.setattr("osrbench.inference.reference.DEFAULT_MODEL", "timm:resnet18")
    monkeypatch.setattr("osrbench.inference.reference.DEFAULT_IMAGE_SIZE", 32)
    torch.manual_seed(0)
    save_file(timm.create_model("resnet18").state_dict(), "resnet18.safetensors")
    overlay = {"file": "resnet18.safetensors", "input_size": (3, 32, 32)}
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, pretrained_cfg_overlay=overlay))


def write_species_photos():
    """Write twelve species of distinct colors, new photos of them with one truncated file, and their taxonomy."""
    rng = np.random.default_rng(0)
    species_names = [f"Genus{index // 3} spécies{index}" for index in range(12)]
    for species_index, name in enumerate(species_names):
        color = 100 * np.array([species_index % 3, species_index // 3 % 2 * 2, species_index // 6 * 2])
        for root, image_count in (("photos", 40), ("new-photos", 5)):
            Path(root, name).mkdir(parents=True)
            for index in range(image_count):
                pixels = color + rng.integers(40, size=(24, 32, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(Path(root, name, f"{index}.png"))
    Path("new-photos/truncated.jpg").write_bytes(b"\xff\xd8")
    rows = [(f"F{index // 6}", name.split()[0], name) for index, name in enumerate(species_names)]
    pd.DataFrame(rows, columns=["Family", "Genus", "Species"]).to_excel("species.xlsx", index=False, startrow=2)


def test_your_photos_page(untrained_download):
    write_species_photos()
    summary, *_ = run_page_commands("your-photos.md")
    assert "61 files" in summary
    assert Path("flags.html").exists()
    assert Path("check/report/report.html").exists()

    for path in ("flags.csv", "flags-check.csv"):
        flags = pd.read_csv(path)[:-1]
        assert (flags["nearest_known"] == flags["photo"].str.split("/").str[1]).all()
        assert (flags["verdict"] == "known").mean() > 0.8

    run_cli("flag", "check", "new-photos", "--all-known", "--out", "flags-all.csv")
    assert Path("flags-all.csv").read_bytes() == Path("flags-check.csv").read_bytes()

    run_cli("flag", "check", "new-photos", "--no-all-known", "--out", "flags-held-out.csv")
    flags = pd.read_csv("flags-held-out.csv")
    assert flags.iloc[-1][["photo", "verdict"]].tolist() == ["new-photos/truncated.jpg", "not read"]
    flags = flags[:-1]
    species = flags["photo"].str.split("/").str[1]
    classes = Split.load("split").classes
    is_known = species.isin(classes["name"][classes["role"] == "known"])
    assert (flags["verdict"] == np.where(is_known, "known", "unknown")).mean() > 0.85
    assert (flags["nearest_known"] == species)[is_known].all()
    assert "exists" in run_cli_expecting_error("flag", "check", "new-photos", "--out", "flags.csv")
