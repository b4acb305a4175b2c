"""Execution of tasks on an existing Dask cluster."""
