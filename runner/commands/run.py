"""The command with no name: it runs jobs, or shows what one of Hydra's flags asks for."""

from argparse import Namespace
from typing import TYPE_CHECKING

from runner.commands.subcommands import command_line
from runner.config import compose, hydra_flags, trust
from runner.config.catalog import Catalog
from runner.config.composer import Composer
from runner.errors import RefusedError
from runner.system.progress import say, show

if TYPE_CHECKING:
    from runner.sweep.sweep import Sweep


def run(args: Namespace) -> int:
    _check_flags(args)
    flags = {name: getattr(args, name) for name in ("config_path", "config_name", "config_dir")}
    flags["only_shows"] = bool(args.cfg or args.info)
    if args.help:
        options = hydra_flags.option_names(Catalog(args.overrides, **flags))
        text = f"{args.parser.format_help()}\n{options}"
    elif args.hydra_help:
        text = hydra_flags.hydra_help(Catalog(**flags), args.parser, args)
    elif args.shell_completion:
        text = hydra_flags.completion(Catalog(**flags), args.overrides)
    else:
        composer = Composer(args.overrides, args.multirun, **flags)
        if args.cfg:
            text = hydra_flags.config(composer, args.cfg, args.package, args.resolve)
        elif args.info:
            text = hydra_flags.info(composer, args.info)
        else:
            return _run_jobs(compose.command_of(composer, may_download=True))
    show(text.removesuffix("\n"))
    return 0


def _check_flags(args: Namespace) -> None:
    if args.experimental_rerun:
        raise RefusedError("To run a job again, use +experiment=<its folder>/config.yaml.")
    if (args.resolve or args.package) and not (args.cfg or args.help):
        raise RefusedError("--resolve and --package go with --cfg. Add --cfg job.")
    modes = (args.run, args.cfg, args.info, args.shell_completion)
    if sum(map(bool, modes)) > 1 or (args.run and args.multirun):
        raise RefusedError("Give only one of --run, --multirun, --cfg, --info and -sc.")


def _run_jobs(command: compose.Command) -> int:
    # Imported only now, so that a refusal comes at once.
    from runner.reporting import grids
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
            _sum_up(sweep)
    return 0 if sweep.succeeded else 1


def _sum_up(sweep: "Sweep") -> None:
    from runner.reporting import grids, tables

    say("")
    show(grids.overview(sweep.results).as_text())
    for warning in tables.warnings(sweep.results):
        say(f"Warning: {warning}")
    for path in sweep.winners():
        say(f"Winner: {path}")
    if (sweep.folder / "report.html").exists():
        say(f"Report: {sweep.folder / 'report.html'} and report.md")
    if folders := sweep.unsure_folders():
        confirm = command_line("confirm", folders)
        say(f"The fastest setting is not sure yet. To settle it: {confirm}")
