"""The `eval` command."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from osrbench.cli.messages import replace_parameters
from osrbench.errors import ConfigError

if TYPE_CHECKING:
    from osrbench.evaluation import Record

SHARED_OPTIONS = ("protocol", "split", "data", "rules", "on", "threshold", "balance", "bootstrap", "seed", "rank")
OPTIONS_BY_MODE = {
    "method": ("seeds", "budget", "base", "members", "set", "device", "backbone", "image_size", "tensorboard"),
    "outputs": ("fit_outputs", "higher_is", "logit_classes", "device"),
    "model": ("checkpoint", "checkpoint_key", "precision", "image_size", "probe", "logit_classes", "device"),
}


def _parse_seeds(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    return None if text is None else [click.IntRange(0)(seed, option, context) for seed in text.split(",")]


@click.command("eval")
@click.option("--method", help="Train this reference method, or your own module:name, then evaluate it.")
@click.option("--outputs", metavar="FILE", multiple=True, help="Parquet, NPZ or CSV. Several make an ensemble.")
@click.option(
    "--model", metavar="NAME", help="Run timm:NAME, hf:NAME, a RUN_DIR or your own module:name on the images."
)
@click.option("--protocol", metavar="NAME", help="See osrbench list protocols. Default for a method: digits.")
@click.option("--split", metavar="DIR", help="A directory from make-splits, in place of a protocol.")
@click.option("--data", metavar="DIR", help="The dataset's directory. Default: download it to the cache.")
@click.option("--rules", metavar="all|A,B:KEY=VALUE", help="See osrbench list rules. Your own is module:name.")
@click.option(
    "--threshold", metavar="RULE", help="accept-95, otsu, otsu-test, none or a number. Default: by the outputs."
)
@click.option("--on", metavar="test|val", help="val is for tuning, on a split made with --validation.")
@click.option(
    "--balance/--no-balance", default=None, help="Equal known and unknown counts at each hop. Default: as published."
)
@click.option(
    "--bootstrap", type=int, metavar="N", help="The most replicates for intervals; 0 omits them. Default: 1000."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="The run's seed. Default: 0.")
@click.option("--seeds", metavar="0,1,2", callback=_parse_seeds, help="Method: train once with each of these seeds.")
@click.option("--budget", metavar="NAME", help="Method: which recipe to follow. Required on real data.")
@click.option("--backbone", metavar="timm:NAME", help="Method: the pretrained model of last-block, finetune or cpu.")
@click.option("--tensorboard", is_flag=True, default=None, help="Method: also write the curves to OUT/tensorboard.")
@click.option("--base", metavar="NAME", help="Method: what ggr rectifies. Default: iomatch.")
@click.option("--members", type=int, metavar="N", help="Method: train a deep ensemble of N networks for each seed.")
@click.option("--set", metavar="KEY=VALUE", multiple=True, help="Method: change a setting. May be repeated.")
@click.option("--device", metavar="NAME", help="cpu, cuda, cuda:N or (model) mps. Default: a GPU; for outputs, cpu.")
@click.option(
    "--fit-outputs", metavar="FILE", multiple=True, help="Outputs: those for the training set, to fit rules on."
)
@click.option("--higher-is", metavar="known|unknown", help="Outputs: what a high score means. Default: known.")
@click.option("--logit-classes", metavar="A,B,...", help="Outputs, model: the id or name of each logit's class.")
@click.option("--rank", metavar="NAME", help="The rank that a coarse model predicts or is trained on, such as genus.")
@click.option("--checkpoint", metavar="FILE", help="Model: its weights, as safetensors or a state_dict.")
@click.option("--checkpoint-key", metavar="KEY", help="Model: which weights of the file. Default: the moving average.")
@click.option("--precision", metavar="NAME", help="Model: float32 or bfloat16. Default: bfloat16 where it is native.")
@click.option(
    "--image-size", type=click.IntRange(8, 2048), metavar="N", help="Method, model: the backbone's input size."
)
@click.option("--probe", is_flag=True, default=None, help="Model: replace its last linear layer with a fitted one.")
@click.option("--report/--no-report", default=None, help="Also write a page, figures and tables. Default: for --model.")
@click.option("--out", metavar="DIR", help="The run's directory, where a method resumes. Default: a new one in runs/.")
@click.option("--json", "as_json", is_flag=True, help="Print the record, and nothing else, to standard output.")
def eval_command(out: str | None, report: bool | None, as_json: bool, **raw_options: Any) -> None:
    """Evaluate a model or its outputs, or train and evaluate a method."""
    options = {name: value for name, value in raw_options.items() if value not in (None, ())}
    mode = select_mode(options)
    target = options.pop(mode)

    from osrbench.evaluation.run_directory import make_run_directory_path
    from osrbench.report.console import format_record
    from osrbench.utils.filesystem import to_json

    run_path = Path(out) if out else make_run_directory_path(Path(target[0]).stem if mode == "outputs" else target)
    record = _run_evaluation(mode, target, run_path, options)
    if mode == "method" and not _is_main_process():
        return
    click.echo(to_json(record.to_dict()).rstrip() if as_json else replace_parameters(format_record(record)))

    quoted_path = shlex.quote(str(run_path))
    click.echo(f"Saved in {run_path}", err=as_json)
    if report is None:
        report = mode == "model"
    if report:
        from osrbench.report.html import get_or_write_report

        click.echo(f"The report is {get_or_write_report(run_path)}", err=as_json)
    else:
        click.echo(f"For figures and tables: osrbench report {quoted_path}", err=as_json)
    if mode == "model":
        click.echo(f"To use it on new photos: osrbench flag {quoted_path} PHOTOS", err=as_json)
    if record.protocol:
        click.echo(f"To enter it in the leaderboard: osrbench submit {quoted_path} --name NAME", err=as_json)
    if record.protocol and mode == "method":
        _suggest_real_protocol(record.protocol, target, raw_options["base"], to_stderr=as_json)


def select_mode(options: dict[str, Any]) -> str:
    """Return "method", "outputs" or "model", after checking that every option applies to it."""
    modes = options.keys() & OPTIONS_BY_MODE.keys()
    if len(modes) != 1:
        raise ConfigError("Give one of --method NAME, --outputs FILE and --model NAME.")
    (mode,) = modes
    for name in options:
        if name not in (mode, *SHARED_OPTIONS, *OPTIONS_BY_MODE[mode]):
            raise ConfigError(f"`{name}` has no effect with `{mode}`; remove it.")
    if "seed" in options and "seeds" in options:
        raise ConfigError("Give either --seed or --seeds, and not both.")
    return mode


def _is_main_process() -> bool:
    from osrbench.runtime import distributed

    return distributed.get_rank() == 0


def convert_options(mode: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the command's options as the arguments of `evaluate`, `evaluate_model` or `train`."""
    from osrbench.settings import parse_assignments

    arguments = dict(options)
    if "logit_classes" in arguments:
        arguments["logit_classes"] = arguments["logit_classes"].split(",")
    if mode != "method":
        return arguments
    if "seed" in arguments:
        arguments["seeds"] = [arguments.pop("seed")]
    settings = parse_assignments(arguments.pop("set", ()))
    base = arguments.pop("base", None)
    if base and settings.setdefault("base", base) != base:
        raise ConfigError(f"--base {base} and --set base={settings['base']} name different methods; keep one.")
    return {**arguments, "settings": settings}


def _run_evaluation(mode: str, target: Any, run_path: Path, options: dict[str, Any]) -> "Record":
    arguments = convert_options(mode, options)
    if mode == "outputs":
        from osrbench.evaluation import evaluate

        return evaluate(target, out=run_path, **arguments)
    if mode == "model":
        from osrbench.inference import evaluate_model

        return evaluate_model(target, out=run_path, **arguments)

    from osrbench.training import TensorBoardCallback, train

    if arguments.pop("tensorboard", False):
        arguments["callbacks"] = [TensorBoardCallback(run_path / "tensorboard")]
    return train(target, out=run_path, **arguments)


def _suggest_real_protocol(protocol: str, method: str, base: str | None, *, to_stderr: bool) -> None:
    """After a run on a demonstration protocol, print the command for the real one."""
    from osrbench.data import SOURCES
    from osrbench.splits import get_protocol

    real_protocol = get_protocol(protocol).demonstrates
    if real_protocol is None:
        return
    base_option = f" --base {base}" if base else ""
    data_option = " --data DIR" if SOURCES[get_protocol(real_protocol).source].requires_data else ""
    click.echo(
        f"{protocol} is the small demonstration protocol. The real one needs a GPU:\n"
        f"  osrbench eval --method {method}{base_option} --protocol {real_protocol} --budget paper "
        f"--seeds 0,1,2{data_option}",
        err=to_stderr,
    )
