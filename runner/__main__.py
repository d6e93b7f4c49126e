"""The commands."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from runner import __version__
from runner.errors import RefusedError, suggest
from runner.progress import say

_EXAMPLES = """\
examples:
  python -m runner +experiment=flan_nf4
  python -m runner -m model=distilgpt2 precision=fp32,bf16 workload.batch_size=1,4,16
  python -m runner ui [--output-dir DIR] [--port N]
"""


def run(arguments: Sequence[str]) -> int:
    from omegaconf import OmegaConf

    from runner.config import compose, options
    from runner.redact import redact

    groups = (*options.GROUPS, "+experiment")
    choices = [f"  {g}: {', '.join(sorted(options.files(g.lstrip('+'))))}" for g in groups]
    parser = argparse.ArgumentParser(
        prog="python -m runner",
        description="Measure a model's speed, memory and fidelity.",
        epilog="\n".join([_EXAMPLES, "config options:", *choices]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to the config")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep values with commas")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config, and run nothing")
    parser.add_argument("--version", action="version", version=__version__)
    given = parser.parse_intermixed_args(arguments)
    for word in given.overrides:
        if "=" not in word and not word.startswith("~"):
            raise RefusedError(
                f"'{word}' is no command and no key=value. {suggest(word, COMMANDS)}"
            )
    jobs = compose.compose_jobs(given.overrides, given.multirun)
    if given.cfg:
        print("---\n".join(OmegaConf.to_yaml(redact(job.config())) for job in jobs), end="")
        return 0

    from runner.reporting import grids, tables
    from runner.sweep import Sweep, plan

    if jobs[0].dry_run:
        planned = plan(jobs)
        print(grids.overview(planned).as_text())
        return int(any(result.status in ("failed", "timeout") for result in planned))

    sweep = Sweep(jobs)
    try:
        sweep.run()
    finally:
        if sweep.results:
            say("")
            print(grids.overview(sweep.results).as_text(), flush=True)
            for warning in tables.warnings(sweep.results):
                say(f"Warning: {warning}")
            say(f"Report: {sweep.folder / 'report.md'}")
    return 0 if sweep.succeeded else 1


def ui(arguments: Sequence[str]) -> int:
    from runner.reporting.ui import serve

    parser = argparse.ArgumentParser("python -m runner ui", description="Browse results in MLflow.")
    parser.add_argument("--output-dir", type=Path, default=Path("outputs"), metavar="DIR")
    parser.add_argument("--port", type=int, metavar="N", help="default: 5000, or any that is free")
    given = parser.parse_args(arguments)
    return serve(given.output_dir.expanduser(), given.port)


COMMANDS = {"ui": ui}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup has asked to ignore SIGHUP
            signal.signal(number, signal.default_int_handler)
    try:
        if arguments and arguments[0] in COMMANDS:
            return COMMANDS[arguments[0]](arguments[1:])
        return run(arguments)
    except RefusedError as error:
        say(f"Error: {error}")
        return 2
    except OSError as error:
        say(f"Error: {error}. Check the disk and output_dir. Finished results are kept.")
        return 1
    except KeyboardInterrupt:
        say("Interrupted. Finished results are kept.")
        return 130


if __name__ == "__main__":
    sys.exit(main())
