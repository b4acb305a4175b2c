"""User-level operations, shared by the command line, the GUI and the Python API."""
