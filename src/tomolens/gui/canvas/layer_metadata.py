"""Constants that the napari hooks share with the layers. It imports neither napari nor Qt."""

PLUGIN_NAME = "napari-tomolens"

# Keys of `Layer.metadata`.
PATHS_KEY = "tomolens_paths"
BOXES_KEY = "tomolens_boxes"
SAVE_TABLE_KEY = "tomolens_save_table"
VIEW_LAYER_KEY = "tomolens_of_a_view"

# Without contrast limits napari decodes slices to estimate them. "nearest" aliases a downscaled slice.
IMAGE_STYLE = {"contrast_limits": (0, 255), "interpolation2d": "linear", "rgb": False, "multiscale": False}
