"""Selection of the in-process or the Dask executor."""

from contextlib import AbstractContextManager, nullcontext

from tomolens.core.errors import ClusterError
from tomolens.workflows.execution.tasks import LOCAL_EXECUTOR, Executor


def open_executor(scheduler: str | None) -> AbstractContextManager[Executor]:
    """Connect to the Dask scheduler at the address `scheduler`. If it is None, Dask is not imported."""
    if scheduler is None:
        return nullcontext(LOCAL_EXECUTOR)
    try:
        from tomolens.workflows.execution.cluster.client import connect_to_scheduler
    except ImportError as error:
        raise ClusterError(
            f"The scheduler {scheduler} requires Dask distributed. Install TomoLens with its cluster extra."
        ) from error
    return connect_to_scheduler(scheduler)
