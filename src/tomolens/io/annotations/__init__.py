"""Annotation files, which persist a reader's findings between sessions (the manual's "saved work")."""
