"""Detection of files that are exports of one image, regardless of their headers and encodings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import xxhash
from PIL import Image
from scipy import ndimage

from tomolens.core.errors import ImageError
from tomolens.core.orientation import FLIPS
from tomolens.core.stack import Stack
from tomolens.imaging.slice_image import SliceImage
from tomolens.workflows.execution.prefetch import cache_frame
from tomolens.workflows.execution.tasks import EventCallback, Task

_GRID_SIZE = 48
_MIN_CONTRAST = 0.002  # as a fraction of the value range; a smaller difference is rounding error
_MIN_TEXTURED_CELLS = 100
# Different patients' real images correlate by 0.45 at most, and a lossy, rewindowed or halved copy by 0.85.
_MIN_DUPLICATE_CORRELATION = 0.75
_BLOCK_SIZE = 512


@dataclass(frozen=True, eq=False)
class SliceSignature:
    pixel_hash: str  # of the stored values, so that every lossless export shares it
    texture: np.ndarray  # on a coarse grid: 1 where tissue is brighter than its neighbours, -1 darker, or 0


@dataclass(frozen=True, eq=False)
class ImageSignature:
    fingerprint: str
    slices: list[SliceSignature]  # the requested slices, except blank and unreadable ones


@dataclass(frozen=True)
class SignatureTask(Task[None, ImageSignature | ImageError]):
    stack: Stack
    indices: tuple[int, ...]

    def run(self, shared: None, emit_event: EventCallback) -> ImageSignature | ImageError:
        try:
            signature = ImageSignature(self.stack.fingerprint, [])
        except ImageError as error:
            return self.handle_image_error(error)
        for index in self.indices:
            with suppress(ImageError):
                texture = _compute_texture(SliceImage.from_stack(self.stack, index))
                if np.count_nonzero(texture) >= _MIN_TEXTURED_CELLS:
                    pixels = self.stack[index].astype(np.float32, order="C")
                    signature.slices.append(SliceSignature(xxhash.xxh3_128_hexdigest(pixels.data), texture))
        return signature

    def prepare(self) -> None:
        for index in self.indices:
            cache_frame(self.stack, index)

    def handle_image_error(self, error: ImageError) -> ImageError:
        return ImageError(str(error))


def compute_pixel_keys(signatures: Mapping[Stack, ImageSignature]) -> dict[Stack, set[str]]:
    """Return the pixel hashes of each image's slices, and of the earlier slices that resemble them."""
    slices = [(stack, item) for stack, signature in signatures.items() for item in signature.slices]
    keys: dict[Stack, set[str]] = {stack: set() for stack in signatures}
    self_pairs = [(index, index) for index in range(len(slices))]
    for index, other_index in (*self_pairs, *find_similar_pairs([item.texture for _, item in slices])):
        keys[slices[index][0]].add(f"pixels-{slices[other_index][1].pixel_hash}")
    return keys


def find_similar_pairs(textures: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Yield (index, earlier index) for each pair of textures that correlate under any flip."""
    grids = np.array(textures, np.float32).reshape(-1, _GRID_SIZE, _GRID_SIZE)
    grids /= np.linalg.norm(grids, axis=(1, 2), keepdims=True)
    for start in range(0, len(grids), _BLOCK_SIZE):
        block, earlier = grids[start : start + _BLOCK_SIZE], grids[: start + _BLOCK_SIZE]
        correlations = [np.tensordot(flip.orient_array(block), earlier, ((1, 2), (1, 2))) for flip in FLIPS]
        is_similar = np.tril(np.max(correlations, axis=0) >= _MIN_DUPLICATE_CORRELATION, start - 1)
        yield from ((start + row, column) for row, column in np.argwhere(is_similar).tolist())


def _compute_texture(image: SliceImage) -> np.ndarray:
    grid = np.asarray(Image.fromarray(image.pixels).resize((_GRID_SIZE, _GRID_SIZE), Image.Resampling.BOX))
    detail = grid - ndimage.uniform_filter(grid, 3)
    rows, columns = ((np.arange(_GRID_SIZE) + 0.5) * size / _GRID_SIZE for size in image.shape)
    # The skin line is excluded, because two breasts of the same size share it.
    interior = ndimage.binary_erosion(image.sample_breast_mask(rows, columns), iterations=2, border_value=1)
    return (np.sign(detail) * (interior & (np.abs(detail) > _MIN_CONTRAST * np.ptp(grid)))).astype(np.int8)
