"""The `detect` command."""

from argparse import Namespace

from tomolens.cli.scoring import open_output, require_writable
from tomolens.cli.terminal import print_messages, print_stack_notes, report_problems, show_progress_bar
from tomolens.io.duke.predictions import write_dbtex_table
from tomolens.io.tables.sheet import write_sheet
from tomolens.models import loading
from tomolens.models.directory import read_card
from tomolens.workflows import detect


def run_detect(arguments: Namespace) -> int:
    detect.require_detector(read_card(arguments.model))
    is_dbtex = arguments.format == "dbtex"
    with show_progress_bar() as progress:
        scan = detect.open_search_stacks(arguments.images, arguments.view, arguments.image_type, progress)
        require_writable(arguments.out)
        scan = detect.select_dbtex_stacks(scan) if is_dbtex else scan
        print_stack_notes(scan.stacks)
        if not scan.stacks:
            return report_problems(scan.problems)
        model = loading.load_model(arguments.model, device=arguments.device, progress=progress)
        print_messages(f"Device: {model.device_name}.")
        # The DBTex format has no column for a classification.
        output = detect.detect_in_stacks(
            model, scan.stacks, arguments.threshold, progress, print_messages, classify=not is_dbtex
        )
        with open_output(arguments.out) as (stream, base_directory):
            if is_dbtex:
                write_dbtex_table(
                    ((row.stack, row.finding) for row in output.rows if row.stack and row.finding), stream
                )
            else:
                write_sheet(stream, *detect.format_candidate_table(output.rows, base_directory))
    print_messages(*detect.format_case_scores(output.rows))
    return report_problems([*scan.problems, *output.problems])
