"""The command line."""

import gc
import signal
import sys
from collections.abc import Sequence

from runner import support
from runner.commands import parser
from runner.errors import JobError, RefusedError, is_disk_full
from runner.system.progress import say


def main(arguments: Sequence[str] | None = None) -> int:
    if problem := support.problem():
        say(f"Error: {problem}")
        return 2
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            signal.signal(signum, signal.default_int_handler)
    try:
        args = parser.parse(sys.argv[1:] if arguments is None else arguments)
        return args.command(args)
    except RefusedError as error:
        say(f"Error: {error}")
        return 2
    except JobError as error:
        say(f"Error: {error}")
        return 1
    except OSError as error:
        hint = "The disk is full: free some space." if is_disk_full(error) else "Check the disk."
        say(_with_notes(f"Error: {error}. {hint}", error))
        return 1
    except KeyboardInterrupt as interrupt:
        say(_with_notes("Interrupted.", interrupt))
        return 130


def _with_notes(message: str, error: BaseException) -> str:
    """A command that ends early says in a note what it has kept."""
    return " ".join([message, *getattr(error, "__notes__", ())])


if __name__ == "__main__":
    # Imports make millions of objects that live to the end. Collecting among them takes seconds.
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()
    sys.exit(status)
