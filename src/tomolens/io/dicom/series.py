"""Assembly of stacks from DICOM files: one multi-frame file, or a series of single-frame files."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from tomolens.core.errors import ImageError
from tomolens.core.stack import OrientationRule, Stack
from tomolens.core.stack_info import ImageKind
from tomolens.io.dicom.geometry import compute_slice_spacing
from tomolens.io.dicom.header import get_text, read_header, translate_header_errors
from tomolens.io.dicom.instance import Instance, read_instance
from tomolens.io.dicom.orientation import compute_display_orientation
from tomolens.io.dicom.source import DicomSource
from tomolens.io.duke.laterality import compute_duke_orientation
from tomolens.io.files import FileSnapshot, is_dicom, list_directory
from tomolens.io.limits import check_shape


def open_dicom(path: Path) -> Stack:
    """Open the stack that contains the file `path`, including the other files of its series."""
    instance = read_instance(path)
    if not instance:
        raise ImageError(f"{path.name} is a DICOM file without an image.")
    if not _is_slice_candidate(instance):
        return build_stack([instance])
    instances, problems, series_uid = [instance], [], instance.info.series_uid
    for sibling_path in list_directory(path.parent)[0]:
        try:
            # A truncated file may have only a prefix of the UID.
            if (
                sibling_path != path
                and is_dicom(sibling_path)
                and series_uid.startswith(_read_series_uid(sibling_path))
            ):
                instances += filter(None, [read_instance(sibling_path)])
        except ImageError as error:
            problems.append(str(error))  # it may have been one of the slices
    stack = build_stack(
        next(
            group
            for group in group_instances(instances)
            if _get_instance_key(instance) in map(_get_instance_key, group)
        )
    )
    return stack.with_info(notes=(*stack.info.notes, *problems))


def group_instances(instances: Iterable[Instance]) -> list[list[Instance]]:
    """Group the instances of one directory into stacks, each in slice order."""
    candidates: dict[Hashable, list[Instance]] = defaultdict(list)
    for instance in sorted(instances, key=lambda instance: instance.file.path.name):
        candidates[_get_series_key(instance) if _is_slice_candidate(instance) else instance].append(instance)
    return [group for instances in candidates.values() for group in _sort_into_stacks(instances)]


def build_stack(instances: Sequence[Instance]) -> Stack:
    first, source = instances[0], DicomSource(instances)
    check_shape(first.file.path.parent, source.shape)
    slice_positions = [position for instance in instances for position in instance.slice_positions]
    slice_mm = (
        compute_slice_spacing(slice_positions)
        if len(slice_positions) == source.shape[0] and first.info.kind is not ImageKind.PROJECTIONS
        else None
    )
    info = replace(first.info, spacing_mm=(slice_mm, *first.info.spacing_mm[1:]))
    if len(instances) > 1:
        annotations = {instance.info.burned_in_annotation for instance in instances}
        info = replace(
            info,
            files=tuple(instance.file.path for instance in instances),
            frame_spacings=tuple(
                spacing for instance in instances for spacing in instance.info.frame_spacings
            ),
            burned_in_annotation=True if True in annotations else None if None in annotations else False,
        )
        if info.kind is ImageKind.MAMMOGRAM or (info.kind is ImageKind.UNKNOWN and first.min_slice_count):
            info = replace(info, kind=first.reconstruction_kind, is_kind_certain=True, image_type="dbt")
        if not slice_positions and (missing_count := _count_missing_numbers(instances)):
            note = f"Instance Number skips {missing_count} values: slices may be missing."
            info = replace(info, notes=(*info.notes, note))
    if slice_mm is None and len(set(slice_positions)) > 1 and info.kind is not ImageKind.PROJECTIONS:
        info = replace(
            info, notes=("The slices are not evenly spaced: some may be missing or out of order.",)
        )
    if (stored_count := sum(instance.stored_frame_count for instance in instances)) < source.shape[0]:
        subject = "A" if info.files else "The"
        note = f"{subject} file is truncated: {stored_count} of {source.shape[0]} frames remain."
        info = replace(info, notes=(*info.notes, note))
    rule: OrientationRule | None = None
    if info.duke:
        rule = compute_duke_orientation
    elif info.kind is not ImageKind.NON_BREAST and first.directions:
        rule = partial(compute_display_orientation, first.directions)
    return Stack(source, info, rule)


def _is_slice_candidate(instance: Instance) -> bool:
    info = instance.info
    if instance.format.shape[0] > 1 or not info.series_uid or info.kind is ImageKind.SYNTHETIC_2D:
        return False
    return instance.location is not None or instance.min_slice_count is not None


def _get_series_key(instance: Instance) -> Hashable:
    info = instance.info
    # Each projection is taken at another angle, so its plane does not tell series apart.
    plane = instance.plane if instance.plane and info.kind is not ImageKind.PROJECTIONS else ()
    cosines = tuple(round(cosine, 2) for direction in plane for cosine in direction)
    return info.patient_id, info.series_uid, info.title, instance.format.shape, instance.format.dtype, cosines


def _get_instance_key(instance: Instance) -> Hashable:
    """Return a key that copies of one file share. Some anonymisers give all slices the same UID."""
    return (
        instance.sop_uid or instance.file.path,
        instance.number,
        instance.location,
        _get_series_key(instance),
    )


def _sort_into_stacks(instances: list[Instance]) -> list[list[Instance]]:
    if len(instances) == 1:
        return [instances]
    from natsort import natsort_key

    unique_instances = {_get_instance_key(instance): instance for instance in reversed(instances)}.values()
    instances = sorted(
        unique_instances,
        key=lambda instance: (
            instance.number,
            instance.concatenation_number,
            natsort_key(instance.file.path.name),
        ),
    )
    locations, kind = {instance.location for instance in instances}, instances[0].info.kind
    if kind is ImageKind.PROJECTIONS:
        return [instances]
    if None in locations or len(locations) == 1:
        return _group_without_positions(instances)
    # A repeated position belongs to a second acquisition within the series.
    return _split_repeats(instances, lambda instance: instance.location or 0.0)


def _group_without_positions(instances: list[Instance]) -> list[list[Instance]]:
    """Group the files of one series and view, which are sorted by Instance Number."""
    min_slice_count = instances[0].min_slice_count
    if min_slice_count is None or len(instances) < min_slice_count:
        return [[instance] for instance in instances]
    concatenations: dict[str, list[Instance]] = defaultdict(list)
    for instance in instances:
        concatenations[instance.concatenation_uid].append(instance)
    if 1 < len(concatenations) < len(instances):
        return list(concatenations.values())
    if len({instance.number for instance in instances}) == 1:
        return [instances]
    return _split_repeats(instances, lambda instance: instance.number)


def _split_repeats(instances: list[Instance], get_key: Callable[[Instance], float]) -> list[list[Instance]]:
    """Return stacks sorted by `get_key`. A repeated key belongs to a later acquisition."""
    acquisitions: list[dict[float, Instance]] = []
    for instance in sorted(instances, key=lambda instance: instance.info.acquisition_datetime):
        key = get_key(instance)
        acquisition = next((candidate for candidate in acquisitions if key not in candidate), None)
        if acquisition is None:
            acquisitions.append(acquisition := {})
        acquisition[key] = instance
    return [[acquisition[key] for key in sorted(acquisition)] for acquisition in acquisitions]


def _count_missing_numbers(instances: Sequence[Instance]) -> int:
    """Count the gaps in Instance Number, taking the smallest difference as the increment."""
    numbers = sorted({instance.number for instance in instances})
    increment = min((second - first for first, second in pairwise(numbers)), default=1)
    return round((numbers[-1] - numbers[0]) / increment) + 1 - len(numbers)


def _read_series_uid(path: Path) -> str:
    header = read_header(FileSnapshot.from_path(path), last_keyword="SeriesInstanceUID")
    with translate_header_errors(path):
        return get_text(header.dataset, "SeriesInstanceUID")
