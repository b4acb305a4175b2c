"""Mammographic view codes, and the ranking of several images of one view."""

import re
from typing import cast

from tomolens.core.errors import ImageError
from tomolens.core.stack_info import ImageKind, Side, StackInfo

# DICOM PS3.16 CID 4014: each view's SNOMED CT code, its older SNOMED RT code, and its meaning.
PROJECTION_CODES = {
    "cc": ("399162004", "R-10242", "cranio-caudal"),
    "mlo": ("399368009", "R-10226", "medio-lateral oblique"),
    "ml": ("399260004", "R-10224", "medio-lateral"),
    "lm": ("399352003", "R-10228", "latero-medial"),
    "lmo": ("399099002", "R-10230", "latero-medial oblique"),
    "fb": ("399196006", "R-10244", "caudo-cranial"),
    "sio": ("399188001", "R-102D0", "superolateral to inferomedial oblique"),
    "iso": ("441555000", "R-40AAA", "inferomedial to superolateral oblique"),
    "xcc": ("399265009", "R-102CF", "exaggerated cranio-caudal"),
    "xccl": ("399192008", "R-1024A", "cranio-caudal exaggerated laterally"),
    "xccm": ("399101009", "R-1024B", "cranio-caudal exaggerated medially"),
}
_VIEW = re.compile(rf"(l|r|left|right)[ _-]?({'|'.join(PROJECTION_CODES)})[ _-]?([0-9]?)")


def parse_view(view: str) -> tuple[Side, str, str]:
    """Return the side, projection and repeat digit of a view such as "lcc", "R MLO" or "lcc2"."""
    match = _VIEW.fullmatch(view.strip().lower())
    if not match:
        raise ImageError(f'"{view}" is not a view: specify the side and the projection, as in lcc or rmlo.')
    return cast(Side, match[1][0]), match[2], match[3]


def get_display_rank(info: StackInfo) -> tuple[bool, bool, int]:
    """Return a sort key that prefers scorable images, then unmodified views, then thin slices."""
    return bool(info.refusal_code), bool(info.modifiers), list(ImageKind).index(info.kind)


def require_single_image(view: str | None, image_count: int) -> None:
    """Raise `ImageError` if a `view` is specified for more than one image."""
    if view and image_count > 1:
        raise ImageError(
            f"The view {view!r} applies to a single image, but {image_count} were found. "
            "Specify one image, or omit the view."
        )
