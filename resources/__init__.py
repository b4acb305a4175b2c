"""The napari manifest and the bundled model."""
