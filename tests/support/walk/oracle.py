"""Invariants of a viewer, checked against what napari and Qt display.

The reference is the archive's arrays and the walker's state. None of the product's geometry is used.
"""

import re
from unittest import mock

import numpy as np
from napari.layers import Image, Shapes
from qtpy.QtGui import QImage, QPainter

from support.fake_model import compute_fake_score
from support.walk.archive import get_image_name
from tomolens.gui.napari_private import get_viewer_widget

_SCORE_PATTERN = re.compile(r"(benign|indeterminate|malignant) (\d\.\d\d)", re.IGNORECASE)
_BOX_FIELDS = ("x", "y", "width", "height")
_MIN_PIXELS = 64  # with fewer, unrelated noise could correlate by chance


class Oracle:
    """`model` and `aggregate` are the walker's last choices. `check_counts` counts each kind of check."""

    def __init__(self, pixels, check_counts):
        self.pixels, self.check_counts = pixels, check_counts
        self.model, self.aggregate = "fake", "median"

    def check(self, driver):
        assert "Unexpected" not in driver.session.status.message, driver.session.status.message
        annotations = driver.session.annotations
        self._check_features(driver)
        self._check_panel(driver)
        if driver.viewer.dims.ndisplay == 2:
            self._check_labels(driver)
            for row, world in iter_drawn_boxes(driver):
                self._check_tissue(driver, annotations.get(row["id"]).stack, row, world, "tissue")
            self._check_viewports(driver)

    def check_screen(self, driver):
        """Check the pixels that OpenGL drew. The window must be idle."""
        screen, check_counts = driver.grab_canvas().astype(float), self.check_counts
        annotations = driver.session.annotations
        for viewport in (
            driver.session.viewports.visible
            if annotations.boxes_shown and driver.session.camera.is_slice_mode
            else ()
        ):
            expected_ids = {
                annotation.finding.id
                for annotation in annotations.get_for_stack(viewport.stack)
                if annotation.finding.lesion.slice == viewport.slice_index
            }
            assert expected_ids <= {row["id"] for row, _ in iter_drawn_boxes(driver)}, "A box is not drawn."
        for row, world in iter_drawn_boxes(driver):
            layer, rows, columns = _find_pixels_under_box(driver, world)
            grid = np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1)
            points = map_to_canvas(driver, _get_plane_transform(layer)(grid)).astype(int)
            if not (points.size and (points >= 0).all() and (points < screen.shape[:2]).all()):
                continue
            displayed = screen[points[..., 0], points[..., 1]]
            if len(np.unique(points.reshape(-1, 2), axis=0)) == displayed[..., 0].size:  # no pixel is skipped
                grey = np.where(np.ptp(displayed, axis=-1) == 0, displayed[..., 0], np.nan)
                check_counts["tissue on screen"] += self._assert_same_tissue(
                    driver, annotations.get(row["id"]).stack, row, grey
                )
                edges = map_to_canvas(driver, world).astype(int)
                (top, left), (bottom, right) = np.maximum(edges.min(axis=0) - 2, 0), edges.max(axis=0) + 3
                assert np.ptp(screen[top:bottom, left:right], axis=-1).any(), "A box is covered."

    def _compute_expected_score(self, annotation, index=None, box=None):
        lesion = annotation.finding.lesion
        frame = self.pixels[get_image_name(annotation.stack)][lesion.slice if index is None else index]
        box = box or [getattr(lesion, name) for name in _BOX_FIELDS]
        return compute_fake_score(frame, box, annotation.stack.info, self.model, self.aggregate)

    def _check_score_text(self, location, text, annotation):
        if match := _SCORE_PATTERN.search(text):
            assert match[2] == f"{self._compute_expected_score(annotation):.2f}", (
                f"The {location} has a stale score."
            )
            self.check_counts[location] += 1

    def _check_features(self, driver):
        annotations, listed = driver.session.annotations, []
        for layer in get_box_layers(driver):
            for row in layer.features.to_dict("records"):
                annotation = annotations.get(row["id"])
                assert annotation, "The features contain a box of another case."
                listed.append(row["id"])
                if not np.isnan(row["malignancy"]):
                    expected = self._compute_expected_score(
                        annotation, row["slice"], [row[name] for name in _BOX_FIELDS]
                    )
                    assert row["malignancy"] == expected, "The features have a stale score."
                    self.check_counts["features"] += 1
        displayed_ids = [
            annotation.finding.id
            for viewport in driver.session.viewports.all
            for annotation in annotations.get_for_stack(viewport.stack)
        ]
        if not driver.session.box_layers.is_busy:
            assert sorted(listed) == sorted(displayed_ids), "The features lack a box."

    def _check_panel(self, driver):
        annotations = driver.session.annotations
        if not driver.has_panel("Lesions"):
            return
        panel = driver.get_panel("Lesions")
        assert panel.list.count() == len(annotations.listed), "The list is stale."
        for index, annotation in enumerate(annotations.listed):
            text = panel.list.item(index).text()
            assert text.startswith(f"{annotation.number} "), "The list is stale."
            self._check_score_text("list", text, annotation)
        if panel.score_card.isVisibleTo(panel):
            annotation = annotations.listed[panel.list.currentRow()]
            self._check_score_text("card", panel.score_card.verdict.text(), annotation)
            if values := panel.score_card.values.text().split():
                assert values[0] == f"{self._compute_expected_score(annotation):.2f}", (
                    "The card has a stale score."
                )

    def _check_labels(self, driver, drawn=False):
        numbered = {annotation.number: annotation for annotation in driver.session.annotations.listed}
        boxes = {row["number"]: world for row, world in iter_drawn_boxes(driver)}
        for area, text in _get_painted_text(driver.session.overlay):
            if _SCORE_PATTERN.search(text):
                number = int(text.split()[0])
                self._check_score_text("label", text, numbered[number])
                if number in boxes:
                    corner = map_to_canvas(driver, boxes[number]).min(axis=0)
                    # A label at a viewport's edge shifts along its box to avoid the next viewport.
                    nearest = area.bottom(), np.clip(corner[1], area.left(), area.right())
                    if np.abs(corner - nearest).max() > 8:
                        assert not drawn, "A label is not on its box."
                        driver.grab_canvas()  # after a resize, napari updates its camera only when it draws
                        self._check_labels(driver, drawn=True)
                        return

    def _check_viewports(self, driver):
        """Check that each viewport displays the image and slice that its corner text names."""
        for viewport in driver.session.viewports.visible if driver.session.camera.is_slice_mode else ():
            slices, rows, columns = self.pixels[get_image_name(viewport.stack)].shape
            corner_text = " ".join(text for text, _ in driver.session.overlay.get_corner_lines(viewport))
            index = int(re.search(rf"Slice (\d+) of {slices}", corner_text)[1]) - 1 if slices > 1 else 0
            full_frame = {"slice": index, "x": 0, "y": 0, "width": columns, "height": rows}
            self._check_tissue(driver, viewport.stack, full_frame, viewport.corners, "viewport")

    def _check_tissue(self, driver, stack, row, world, check_name):
        layer, rows, columns = _find_pixels_under_box(driver, world)
        displayed = np.asarray(layer._data_view, float)[np.ix_(rows, columns)]
        self.check_counts[check_name] += self._assert_same_tissue(driver, stack, row, displayed)

    def _assert_same_tissue(self, driver, stack, row, displayed):
        """Return whether `displayed` could be checked, in any orientation, window and slab."""
        settings = driver.session.viewports.get_viewport(stack.fingerprint).rendered.settings
        first = row["slice"] - (settings.slab_size - 1) // 2
        slices = [row["slice"]] if settings.distortion else range(max(first, 0), first + settings.slab_size)
        rows, columns = (
            _get_pixel_centers(row["y"], row["y"] + row["height"]),
            _get_pixel_centers(row["x"], row["x"] + row["width"]),
        )
        frames = self.pixels[get_image_name(stack)]
        stored = frames[slices[0] : slices[-1] + 1].max(axis=0)[np.ix_(rows, columns)]
        orientations = [np.rot90(pixels, turns) for pixels in (stored, stored.T) for turns in range(4)]
        orientations = [pixels for pixels in orientations if pixels.shape == displayed.shape]
        assert orientations, "A box is drawn with the wrong size."
        known = np.isfinite(displayed)
        masks = [known & (pixels > 0) for pixels in orientations]  # skip the background
        pairs = [(pixels[mask], displayed[mask]) for pixels, mask in zip(orientations, masks, strict=True)]
        if settings.distortion or any(len(a) < _MIN_PIXELS or len(np.unique(b)) < 16 for a, b in pairs):
            return False
        correlation = max(abs(np.corrcoef(*pair)[0, 1]) for pair in pairs)
        assert correlation > 0.5, "A box lies on other tissue."
        return True


def get_box_layers(driver):
    """Return the plugin's box layers, excluding the walker's duplicates."""
    shapes = (layer for layer in driver.viewer.layers if isinstance(layer, Shapes))
    return [layer for layer in shapes if "malignancy" in layer.features and layer.source.parent is None]


def iter_drawn_boxes(driver):
    """Yield the features and the world (y, x) corners of each box that napari draws."""
    for layer in get_box_layers(driver):
        if layer.visible and layer.nshapes:
            rows, map_to_world, colors = (
                layer.features.to_dict("records"),
                _get_plane_transform(layer),
                layer.edge_color,
            )
            mesh = layer._data_view._mesh
            vertices = mesh.vertices[mesh.displayed_triangles.ravel()]
            for index in layer._view_indices:
                distances = np.abs(vertices[:, None] - layer.data[index][:, -2:]).max(axis=-1).min(axis=0)
                assert distances.max() < 0.01, "The drawn mesh does not match the box."
                if colors[index][3]:
                    yield rows[index], map_to_world(layer.data[index][:, -2:])


def map_to_canvas(driver, world):
    view = get_viewer_widget(driver.viewer).canvas.view
    points = np.reshape(world, (-1, 2))[:, ::-1]
    return (view.transform * view.scene.transform).map(points)[:, 1::-1].reshape(np.shape(world))


def _get_plane_transform(layer, inverse=False):
    """Return the transform from a layer's (row, column) to world (y, x)."""
    convert = layer.world_to_data if inverse else layer.data_to_world
    origin, *axes = (
        np.array(convert([0] * (layer.ndim - 2) + unit))[-2:] for unit in ([0, 0], [1, 0], [0, 1])
    )
    return lambda points: origin + points @ (np.array(axes) - origin)


def _get_pixel_centers(start, stop):
    """Return the indices of the pixels whose centers lie strictly between two edges."""
    return np.arange(np.ceil(start - 0.495), np.floor(stop - 0.505) + 1).astype(int)


def _find_pixels_under_box(driver, world):
    """Return the topmost image layer under a box, and its rows and columns inside the box."""
    for layer in reversed(driver.viewer.layers):
        if isinstance(layer, Image) and layer.visible:
            corners = _get_plane_transform(layer, inverse=True)(world) + 0.5
            low, high, size = corners.min(axis=0), corners.max(axis=0), np.array(layer.data.shape[-2:])
            if (high > 0.01).all() and (low < size - 0.01).all():
                assert (low > -0.01).all() and (high < size + 0.01).all(), "A box lies on other tissue."  # noqa: PT018
                return layer, _get_pixel_centers(low[0], high[0]), _get_pixel_centers(low[1], high[1])
    raise AssertionError("A box lies on no image.")


def _get_painted_text(widget):
    painted = []
    with mock.patch.object(QPainter, "drawText", lambda _, area, *rest: painted.append((area, rest[-1]))):
        widget.render(QImage(1, 1, QImage.Format.Format_ARGB32))
    return painted
