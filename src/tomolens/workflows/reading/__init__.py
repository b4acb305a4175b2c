"""Support for reading studies, without Qt: worklist, autosave, outline editing, exports and the demo."""
