"""The `export-model` command."""

from argparse import Namespace

from tomolens.cli.terminal import show_progress_bar
from tomolens.models import export


def run_export_model(arguments: Namespace) -> int:
    with show_progress_bar() as progress:
        lines = export.export_model(arguments.model, arguments.out, progress)
    print(*lines, sep="\n")
    return 0
