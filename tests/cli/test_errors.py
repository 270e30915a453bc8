from pathlib import Path

import pytest

from osrbench.errors import ConfigError
from osrbench.training import train
from tests.helpers.commands import run_cli_expecting_error
from tests.helpers.outputs import DIGITS_PROTOCOL


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evla", "'eval'"),
        ("eval --metod ggr", "--method"),
        ("eval", "one of --method NAME, --outputs FILE and --model NAME"),
        ("eval --outputs a.csv --method ggr", "one of --method"),
        ("eval --outputs a.csv --outputs b.csv --fit-outputs c.csv", "each member its own --fit-outputs"),
        ("eval --outputs a.csv --threshold high", "give accept-95, otsu"),
        ("eval --outputs a.csv --bootstrap 5", "takes 100 to"),
        ("eval --outputs a.csv --probe", "--probe has no effect with --outputs"),
        ("eval --model timm:resnet18", "give a --split"),
        ("eval --model resnet18 --protocol osr-digits-hops", "as timm:resnet18"),
        ("eval --model timm:resnet19 --protocol osr-digits-hops", "no model 'resnet19'"),
        ("eval --model timm:resnet18 --protocol osr-digits-hops --checkpoint occupied/file", "is corrupt"),
        ("eval --model timm:resnet18 --protocol osr-digits-hops --rules knnn", "did you mean 'knn'?"),
        ("eval --model timm:resnet18 --protocol osr-inat2021-birds", "lists classes only"),
        ("eval --method nowhere:Mine", "cannot be imported"),
        ("eval --method json:loads", "is not a method"),
        ("compare occupied occupied", "has no record.json"),
        ("compare a.csv b.csv", "a.csv does not exist"),
        ("report occupied", "has no record.json"),
        ("eval --outputs nowhere.csv", "nowhere.csv does not exist"),
        ("eval --outputs occupied", "occupied is a directory"),
        ("eval --outputs occupied/file", "use one of .parquet, .npz, .csv"),
        ("eval --outputs x.csv --split nowhere", "nowhere does not exist"),
        ("eval --outputs x.csv --budget cpu", "--budget has no effect with --outputs"),
        ("eval --method gr", "did you mean 'ggr'?"),
        ("eval --method ggr --protocol ossl-cifar10-6-4-10", "did you mean 'ossl-cifar10-6-4-n10'?"),
        (
            "eval --method ggr --protocol ossl-cifar10-6-4-n10",
            "choose a --budget: cpu, finetune, last-block, paper, short",
        ),
        ("eval --method ggr --protocol osr-inat2021-birds", "ggr is a method for ossl"),
        ("eval --method ggr --budget paper", "choose from cpu"),
        ("eval --method ggr --rules enrgy", "did you mean 'energy'?"),
        ("eval --method ggr --set step=3", "did you mean 'steps'?"),
        ("eval --method ggr --set steps=0", "steps must be in [1, inf), got steps=0"),
        ("eval --method ggr --set steps=many", "steps must be an integer"),
        ("eval --method ggr --set base=iomach", "did you mean 'iomatch'?"),
        ("eval --method ggr --set base=supervised", "no auxiliary loss"),
        ("eval --method ggr --set mode=vrl", "did you mean 'vlr'?"),
        ("eval --method supervised --set unlabelled_ratio=2", "no effect on supervised"),
        ("eval --method ggr --base nscl", "another method for ossl"),
        ("eval --method ggr --set subspace_dim=3", "no effect with mode=vlr"),
        ("eval --method dac --base dac", "no dac setting 'base'"),
        ("eval --method openmatch --set unlabelled_ratio=3", "no effect on openmatch"),
        ("eval --method nscl --members 2", "cannot be averaged"),
        ("eval --method nscl --rank genus", "for open-set recognition"),
        ("eval --method standard --rank genus", "choose from lookalikes"),
        ("eval --method standard --set ema_decay=0.9", "no standard setting"),
        ("residual occupied", "has no record.json"),
        ("eval --method ggr --seeds 0,0", "distinct"),
        ("eval --method ggr --seeds 0-2", "--seeds"),
        ("eval --method ggr --device cuda:99", "no device"),
        ("eval --method ggr --data occupied", "demonstration protocol takes no --data"),
        ("eval --method ggr --out occupied", "occupied already holds something else"),
        ("eval --method ggr --out occupied/file/run", "occupied/file/run cannot be written"),
        ("make-splits cifar-10", "did you mean 'cifar10'?"),
        ("make-splits cifar10 --data occupied", "occupied holds no intact cifar-10-batches-py"),
        ("make-splits inat2021", "needs --taxon"),
        ("make-splits inat2021 --taxon bird", "did you mean 'birds'?"),
        ("make-splits inat2021 --taxon birds --seed 2", "--metadata"),
        ("make-splits inat2021 --taxon birds --metadata nowhere.csv", "nowhere.csv does not exist"),
        ("make-splits digits --taxon birds", "--taxon has no effect"),
        ("make-splits digits --known 10", "--known must be at most 9, got --known 10"),
        ("make-splits digits --labels-per-class 200", "128 training images, not 200; lower --labels-per-class"),
        ("make-splits digits --seed -1", "got seed=-1"),
        ("make-splits digits --task ncd --labels-per-class 3", "no effect on ncd splits"),
        ("make-splits digits --task ncf", "did you mean 'ncd'?"),
        ("make-splits digits --unlabelled 100", "give both or neither"),
        ("make-splits digits --correlated", "--correlated is not defined for digits"),
        ("make-splits digits --test-share 0.5", "a test set of its own"),
        ("make-splits digits --known 2 --validation", "needs three"),
        ("make-splits inat2021 --taxon birds --validation", "needs the lists of images"),
        ("make-splits inat2021 --taxon mammals", "--metadata or --download"),
        ("make-splits inat2021 --taxon birds --metadata occupied", "no train.json"),
        ("make-splits folder", "--data"),
        ("make-splits folder --data nowhere", "no directory nowhere"),
        ("make-splits folder --data occupied", "no classes"),
        ("make-splits hub --data occupied", "no Parquet files"),
        ("make-splits imagenet1k --data occupied", "train/ and val/"),
        ("make-splits imagenet30 --metadata occupied", "no train_unlabeled_full.txt"),
        ("make-splits imagenet30 --labelled-percent 2", "1 and 5 percent only"),
        ("eval --method ggr --on val", "--validation"),
        ("audit occupied", "no split.json"),
        ("audit occupied --plot x.gif", ".png"),
        ("download inat2021 --data x", "train (239.9 GB)"),
        ("download cifar10 --data x", "inat2021 only"),
        ("submit nowhere --name x", "nowhere does not exist"),
        ("submit occupied --name ..", "needs a letter or digit"),
        ("leaderboard show ossl-digits", f"did you mean '{DIGITS_PROTOCOL}'?"),
        ("leaderboard show --leaderboards nowhere", "no directory nowhere"),
        ("list method", "did you mean 'methods'?"),
    ],
)
def test_invalid_command_fails_with_one_line_and_writes_nothing(command, message):
    Path("occupied").mkdir()
    Path("occupied/file").touch()
    assert message in run_cli_expecting_error(*command.split())
    assert sorted(Path().rglob("*")) == [Path("occupied"), Path("occupied/file")]


def test_library_message_names_parameter_and_command_line_names_flag():
    with pytest.raises(ConfigError, match="got `members=0`"):
        train("standard", members=0)
    assert "got --members 0" in run_cli_expecting_error("eval", "--method", "standard", "--members", 0)
