"""Image and mask file formats. `registry.IMAGE_FORMATS` lists them."""
