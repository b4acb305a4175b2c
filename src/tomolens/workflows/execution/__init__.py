"""Execution of tasks in this process, in a worker process or on a Dask cluster."""
