"""Dock panels and their child widgets. A panel passes each child only the controllers that it uses."""
