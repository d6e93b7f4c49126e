"""The arguments of every command."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from runner import __version__
from runner.commands import subcommands
from runner.errors import RefusedError, suggest

_PROGRAM = "python -m runner"
_EXAMPLES = """\
examples:
  python -m runner +experiment=flan_nf4
  python -m runner -m model=distilgpt2 precision=fp32,bf16 workload.batch_size=1,4,16
"""


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The result's `command` takes it, and returns the exit status."""
    parsers = _subcommands()
    # Flags may stand between the other arguments, which argparse allows only within one command.
    if arguments and arguments[0] in parsers:
        return parsers[arguments[0]].parse_intermixed_args(arguments[1:])
    args = _jobs_parser(parsers).parse_intermixed_args(arguments)
    for override in args.overrides:
        if "=" not in override and not override.startswith("~"):
            hint = suggest(override, parsers)
            raise RefusedError(f"'{override}' is no command and no key=value. {hint}")
    return args


def _jobs_parser(others: dict[str, argparse.ArgumentParser]) -> argparse.ArgumentParser:
    """With no command's name, the arguments are Hydra's."""
    from runner.commands.run import run
    from runner.config.hydra_internals import get_args_parser

    commands = [f"  {name:9}{other.description}" for name, other in others.items()]
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Measure a model's speed, memory and fidelity.",
        epilog="\n".join([_EXAMPLES, f"commands ({_PROGRAM} COMMAND --help):", *commands]),
        parents=[get_args_parser()],
        conflict_handler="resolve",
        add_help=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--experimental-rerun", help=argparse.SUPPRESS)
    parser.add_argument("--config-path", "-cp", metavar="DIR", help="Where your primary config is")
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="Its name; default: config")
    about = f'Tab completion: eval "$({_PROGRAM} -sc install=bash)"'
    parser.add_argument("--shell-completion", "-sc", action="store_true", help=about)
    parser.set_defaults(command=run, parser=parser)
    return parser


def _subcommands() -> dict[str, argparse.ArgumentParser]:
    commands = argparse.ArgumentParser(prog=_PROGRAM).add_subparsers()
    outputs = subcommands.OUTPUTS

    def add(command: Callable[[argparse.Namespace], int], about: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(command.__name__, description=about)
        parser.set_defaults(command=command)
        return parser

    ui = add(subcommands.ui, "Browse results in MLflow.")
    ui.add_argument("--output-dir", type=path, metavar="DIR")
    ui.add_argument("--port", type=int, metavar="N", help="default: 5000, or any that is free")

    report = add(subcommands.report, "Make report.html and results.csv from stored results.")
    report.add_argument("paths", nargs="*", type=path, default=[outputs], metavar="PATH")
    report.add_argument("--out", type=path, default=outputs / "report", metavar="DIR")

    compare = add(subcommands.compare, "Tell whether like jobs have become faster or slower.")
    compare.add_argument("old", type=path, metavar="OLD")
    compare.add_argument("new", type=path, metavar="NEW")
    about = "exit with 1 where the data shows that a job takes this much longer"
    compare.add_argument("--max-slowdown", type=percent, metavar="PERCENT", help=about)
    about = "run both sides of each pair again here, interleaved"
    compare.add_argument("--confirm", action="store_true", help=about)

    confirm = add(subcommands.confirm, "Measure the fastest settings again, interleaved.")
    confirm.add_argument("paths", nargs="*", type=path, default=[outputs], metavar="PATH")

    export = add(subcommands.export, "Make an MLflow model that runs a winner without runner.")
    export.add_argument("config", type=path, metavar="BEST_YAML")
    export.add_argument("--out", type=path, required=True, metavar="DIR", help="new, or empty")
    about = "or a checkpoint of its int4 or int8, for transformers and vLLM"
    formats = ("mlflow", "compressed-tensors")
    export.add_argument("--format", choices=formats, default=formats[0], help=about)
    export.add_argument("--register", metavar="NAME", help="add it to MLflow's model registry")

    sync = add(subcommands.sync, "Log the stored results that MLflow lacks.")
    sync.add_argument("--output-dir", type=path, default=outputs, metavar="DIR")
    sync.add_argument("--uri", help="default: MLFLOW_TRACKING_URI, or else each job's own store")
    sync.add_argument("--experiment", metavar="NAME", help="default: each job's own")

    cache = add(subcommands.cache, "List the converted models and compiled code that are kept.")
    cache.add_argument("--clear", action="store_true", help="remove all that is not in use")

    for parser in (compare, confirm):
        about = "the time for all the confirmations; default: 300 for each"
        parser.add_argument("--budget-s", type=seconds, metavar="N", help=about)
    for parser in (compare, confirm, export):
        about = "run the code that a file names, even if no job of yours has"
        parser.add_argument("--trust", action="store_true", help=about)
    return commands.choices


# argparse names these in its message, as in "invalid seconds value".


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path's raises on an unknown user)


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise ValueError(text)
    return value


def percent(text: str) -> float:
    if not 0 <= (value := float(text.removesuffix("%"))) < math.inf:
        raise ValueError(text)
    return value
