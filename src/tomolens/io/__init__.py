"""Reading and writing images, masks, lesion tables and annotations."""
