"""`info` and `distort`: the commands that need no model."""

import json
from argparse import Namespace

from tomolens.cli.terminal import print_stack_notes, report_problems
from tomolens.io.read import read_stack
from tomolens.workflows.reading.image_description import describe_images, format_descriptions


def run_info(arguments: Namespace) -> int:
    entries = describe_images(arguments.path, arguments.view)
    if descriptions := [entry for entry in entries if "problem" not in entry]:
        print(json.dumps(descriptions, indent=1) if arguments.json else format_descriptions(descriptions))
    return report_problems([entry["problem"] for entry in entries if "problem" in entry])


def run_distort(arguments: Namespace) -> int:
    from tomolens.workflows.inference.distortion_preview import write_distorted_slice

    stack = read_stack(arguments.path, arguments.view)
    print_stack_notes([stack])
    slice_index = len(stack) // 2 if arguments.slice is None else arguments.slice
    write_distorted_slice(stack, slice_index, arguments.kind, arguments.level, arguments.out)
    return 0
