"""The command's entry point."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from tomolens.cli.parser import build_parser
from tomolens.cli.terminal import print_messages
from tomolens.core.errors import format_error, is_expected_error

_INTERRUPTED_STATUS = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The exit status is 0 only if every file and row succeeded."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would use its code page
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    tokens = sys.argv[1:] if argv is None else list(argv)
    arguments = build_parser(tokens[0] if tokens else "").parse_args(tokens)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # otherwise each download retry prints two lines
    atexit.register(gc.freeze)  # otherwise collecting torch's objects delays the exit by a second or more
    # Each command imports its own workflow, so that `--help` and `info` load no unnecessary libraries.
    module_name, _, function_name = arguments.handler.partition(":")
    try:
        return getattr(import_module(f"tomolens.cli.{module_name}"), function_name)(arguments)
    except KeyboardInterrupt:
        print_messages("Stopped." + " Run the same command again to resume." * ("scheduler" in arguments))
        return _INTERRUPTED_STATUS
    except BrokenPipeError:  # the consumer, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if not is_expected_error(error):
            from tomolens.io.error_log import log_unexpected_error

            log_unexpected_error(error)
            raise
        print_messages(format_error(error))
        return 1
