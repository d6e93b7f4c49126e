"""The command line."""

import argparse
import errno
import gc
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runner import __version__, support
from runner.errors import JobError, RefusedError, suggest
from runner.system.progress import say, show

if TYPE_CHECKING:
    from runner.config.compose import Command
    from runner.reporting.stored import Stored

_OUTPUTS = Path("outputs")
_EXAMPLES = """\
examples:
  python -m runner +experiment=flan_nf4
  python -m runner -m model=distilgpt2 precision=fp32,bf16 workload.batch_size=1,4,16
  python -m runner ui [--output-dir DIR] [--port N]
  python -m runner report [PATH...] [--out DIR]
  python -m runner compare OLD NEW [--max-slowdown PERCENT] [--confirm] [--budget-s N] [--trust]
  python -m runner confirm [PATH...] [--budget-s N] [--trust]
  python -m runner export BEST_YAML --out DIR [--register NAME] [--trust]
  python -m runner sync [--output-dir DIR] [--uri URI]
"""


def _parser() -> argparse.ArgumentParser:
    """Has Hydra's flags."""
    from runner.config.hydra_internals import get_args_parser

    parser = argparse.ArgumentParser(
        prog="python -m runner",
        description="Measure a model's speed, memory and fidelity.",
        parents=[get_args_parser()],
        conflict_handler="resolve",
        add_help=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--experimental-rerun", help=argparse.SUPPRESS)
    parser.add_argument("--config-path", "-cp", metavar="DIR", help="Where your primary config is")
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="Its name; default: config")
    completes = 'Tab completion: eval "$(python -m runner -sc install=bash)"'
    parser.add_argument("--shell-completion", "-sc", action="store_true", help=completes)
    return parser


def run(arguments: Sequence[str]) -> int:
    from runner.config import compose, hydra_flags, options
    from runner.config.catalog import Catalog
    from runner.config.composer import Composer

    args = (parser := _parser()).parse_intermixed_args(arguments)
    flags = {name: getattr(args, name) for name in ("config_path", "config_name", "config_dir")}
    _check_flags(args)
    flags["only_shows"] = bool(args.cfg or args.info)
    if args.help:
        catalog, groups = Catalog(args.overrides, **flags), (*options.GROUPS, "+experiment")
        choices = [f"  {group}: {', '.join(catalog.names(group.lstrip('+')))}" for group in groups]
        parser.epilog = "\n".join([_EXAMPLES, "config options:", *choices])
        return _shown(parser.format_help())
    if args.hydra_help:
        return _shown(hydra_flags.hydra_help(Catalog(**flags), parser, args))
    if args.shell_completion:
        return _shown(hydra_flags.completion(Catalog(**flags), args.overrides))
    composer = Composer(args.overrides, args.multirun, **flags)
    if args.cfg:
        return _shown(hydra_flags.config(composer, args.cfg, args.package, args.resolve))
    if args.info:
        return _shown(hydra_flags.info(composer, args.info))
    return _run_jobs(compose.command_of(composer))


def _check_flags(args: argparse.Namespace) -> None:
    for override in args.overrides:
        if "=" not in override and not override.startswith("~"):
            raise RefusedError(
                f"'{override}' is no command and no key=value. {suggest(override, COMMANDS)}"
            )
    if args.experimental_rerun:
        raise RefusedError("To run a job again, use +experiment=<its folder>/config.yaml.")
    if (args.resolve or args.package) and not (args.cfg or args.help):
        raise RefusedError("--resolve and --package go with --cfg. Add --cfg job.")
    modes = (args.run, args.cfg, args.info, args.shell_completion)
    if sum(map(bool, modes)) > 1 or (args.run and args.multirun):
        raise RefusedError("Give only one of --run, --multirun, --cfg, --info and -sc.")


def _shown(text: str) -> int:
    show(text.removesuffix("\n"))
    return 0


def _run_jobs(command: "Command") -> int:
    from runner.config import trust
    from runner.reporting import grids, tables
    from runner.sweep.sweep import Sweep, plan

    if command.jobs[0].dry_run:
        planned = plan(command)
        show(grids.overview(planned).as_text())
        return int(any(result.status in ("failed", "timeout") for result in planned))

    sweep = Sweep(command)
    try:
        sweep.run()
    finally:
        trust.remember(command, sweep.results)
        if sweep.results:
            say("")
            show(grids.overview(sweep.results).as_text())
            for warning in tables.warnings(sweep.results):
                say(f"Warning: {warning}")
            for path in sweep.files("best.yaml"):
                say(f"Winner: {path}")
            if (sweep.folder / "report.html").exists():
                say(f"Report: {sweep.folder / 'report.html'} and report.md")
            if folders := sweep.unsure_folders():
                command_line = _command_line("confirm", folders)
                say(f"The fastest setting is not sure yet. To settle it: {command_line}")
    return 0 if sweep.succeeded else 1


def _command_line(name: str, paths: Sequence[Path]) -> str:
    return shlex.join(["python", "-m", "runner", name, *map(str, paths)])


def ui(arguments: Sequence[str]) -> int:
    from runner.tracking.ui import serve

    parser = argparse.ArgumentParser("python -m runner ui", description="Browse results in MLflow.")
    parser.add_argument("--output-dir", type=Path, metavar="DIR")
    parser.add_argument("--port", type=int, metavar="N", help="default: 5000, or any that is free")
    args = parser.parse_args(arguments)
    uri = "" if args.output_dir else os.environ.get("MLFLOW_TRACKING_URI", "")
    return serve((args.output_dir or _OUTPUTS).expanduser(), args.port, uri)


def report(arguments: Sequence[str]) -> int:
    from runner.reporting import frame, page, ranking
    from runner.result import write_whole

    about = "Make report.html and results.csv from stored results."
    parser = argparse.ArgumentParser("python -m runner report", description=about)
    parser.add_argument("paths", nargs="*", type=Path, default=[_OUTPUTS], metavar="PATH")
    parser.add_argument("--out", type=Path, default=_OUTPUTS / "report", metavar="DIR")
    args = parser.parse_intermixed_args(arguments)
    loaded, folder = _read(*args.paths), args.out.expanduser()
    if folder.exists() and not folder.is_dir():
        raise RefusedError(f"'{folder}' is a file. Give --out a folder.")
    write_whole(folder / "results.csv", frame.to_csv(loaded.results))
    write_whole(folder / "report.html", page.render(loaded.results, loaded.skipped))
    show(ranking.best_settings(loaded.results).as_text())
    say(f"Report: {folder / 'report.html'}")
    return 0


def compare(arguments: Sequence[str]) -> int:
    from runner.reporting.comparison import Comparison

    about = "Tell whether like jobs have become faster or slower."
    parser = argparse.ArgumentParser("python -m runner compare", description=about)
    parser.add_argument("old", type=Path, metavar="OLD")
    parser.add_argument("new", type=Path, metavar="NEW")
    gate_help = "exit with 1 where the data shows that a job takes this much longer"
    parser.add_argument("--max-slowdown", type=percent, metavar="PERCENT", help=gate_help)
    confirm_help = "run both sides of each pair again here, interleaved"
    parser.add_argument("--confirm", action="store_true", help=confirm_help)
    _add_budget(parser)
    _add_trust(parser)
    args = parser.parse_args(arguments)
    if args.budget_s and not args.confirm:
        raise RefusedError("--budget-s is the time for --confirm. Add that.")
    old, new, is_whole = _read(args.old), _read(args.new), True
    comparison = Comparison.of(old.results, new.results)
    if args.confirm:
        from runner.confirm import command

        new.folders |= old.folders
        confirmations = command.run(command.of_pairs(comparison), new, args.budget_s, args.trust)
        is_whole = all(result.status == "ok" for result in confirmations)
        comparison = Comparison.of(old.results, new.results)
    show(comparison.as_text())
    failures = [] if args.max_slowdown is None else comparison.gate_failures(args.max_slowdown)
    for failure in failures:
        say(f"Gate missed: {failure}")
    for doubt in [] if args.max_slowdown is None else comparison.gate_doubts(args.max_slowdown):
        say(f"Warning: {doubt}")
    return int(bool(failures) or not is_whole)


def confirm(arguments: Sequence[str]) -> int:
    from runner.confirm import command
    from runner.reporting import ranking

    about = "Measure each group's fastest setting again, interleaved with its close rivals."
    parser = argparse.ArgumentParser("python -m runner confirm", description=about)
    parser.add_argument("paths", nargs="*", type=Path, default=[_OUTPUTS], metavar="PATH")
    _add_budget(parser)
    _add_trust(parser)
    args = parser.parse_intermixed_args(arguments)
    loaded = _read(*args.paths)
    if not (contests := command.of_groups(loaded)):
        say("Nothing to confirm: no group has two timed settings that are still unconfirmed.")
    confirmations = command.run(contests, loaded, args.budget_s, args.trust)
    say("")
    show(ranking.best_settings(loaded.results).as_text())
    if confirmations:
        say(f"For a page with these verdicts: {_command_line('report', args.paths)}")
    return int(any(result.status != "ok" for result in confirmations))


def export(arguments: Sequence[str]) -> int:
    from runner.export.command import export as export_model

    about = "Make a folder that runs a tune's winner without runner, as an MLflow model."
    parser = argparse.ArgumentParser("python -m runner export", description=about)
    parser.add_argument("config", type=Path, metavar="BEST_YAML")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="new, or empty")
    parser.add_argument("--register", metavar="NAME", help="add it to MLflow's model registry")
    _add_trust(parser)
    args = parser.parse_args(arguments)
    try:
        export_model(args.config.expanduser(), args.out.expanduser(), args.register, args.trust)
    except JobError as error:
        say(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    return 0


def _add_budget(parser: argparse.ArgumentParser) -> None:
    about = "the time for all the confirmations; default: 300 for each"
    parser.add_argument("--budget-s", type=seconds, metavar="N", help=about)


def _add_trust(parser: argparse.ArgumentParser) -> None:
    about = "run the code that a file names, even if no job of yours has"
    parser.add_argument("--trust", action="store_true", help=about)


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise ValueError(text)
    return value


def percent(text: str) -> float:
    if not 0 <= (value := float(text.removesuffix("%"))) < float("inf"):
        raise ValueError(text)
    return value


def sync(arguments: Sequence[str]) -> int:
    from runner.tracking import sync

    about = "Log the stored results that MLflow lacks."
    parser = argparse.ArgumentParser("python -m runner sync", description=about)
    parser.add_argument("--output-dir", type=Path, default=_OUTPUTS, metavar="DIR")
    parser.add_argument("--uri", help="default: MLFLOW_TRACKING_URI, or else each job's own store")
    parser.add_argument("--experiment", metavar="NAME", help="default: each job's own")
    args = parser.parse_args(arguments)
    folder = args.output_dir.expanduser()
    return 0 if sync.sync(_read(folder), folder, args.uri, args.experiment) else 1


def _read(*paths: Path) -> "Stored":
    from runner.reporting import stored

    loaded = stored.read_and_warn(paths)
    if not loaded.results:
        names = ", ".join(f"'{path}'" for path in paths)
        raise RefusedError(f"Found no result.json to read in {names}. Name a job's output_dir.")
    return loaded


COMMANDS = {
    "ui": ui,
    "report": report,
    "compare": compare,
    "confirm": confirm,
    "export": export,
    "sync": sync,
}


def main(arguments: Sequence[str] | None = None) -> int:
    if problem := support.problem():
        say(f"Error: {problem}")
        return 2
    arguments = sys.argv[1:] if arguments is None else arguments
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            signal.signal(signum, signal.default_int_handler)
    try:
        if arguments and arguments[0] in COMMANDS:
            return COMMANDS[arguments[0]](arguments[1:])
        return run(arguments)
    except RefusedError as error:
        say(f"Error: {error}")
        return 2
    except OSError as error:
        hint = "Check the disk"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            hint = "The disk is full: free some space, and add resume=true"
        say(f"Error: {error}. {hint}. Finished results are kept.")
        return 1
    except KeyboardInterrupt:
        say("Interrupted. Finished results are kept.")
        return 130


if __name__ == "__main__":
    # Imports make millions of objects that live to the end. Collecting among them takes seconds.
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()
    sys.exit(status)
