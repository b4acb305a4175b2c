"""The napari layers, overlay, bars, input handling and dialogs that present the controllers' state."""
