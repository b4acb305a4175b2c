"""A real Dask scheduler and its workers, as subprocesses bound to the loopback address."""

import os
import subprocess
import sys

import torch
from distributed import Client

_LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class LocalDaskCluster:
    """All output goes to `log_path`. The workers have no nanny, so a killed worker is not restarted."""

    def __init__(self, directory):
        self.directory, self.log_path, self._processes, self._workers = (
            directory,
            directory / "log.txt",
            [],
            {},
        )
        self._start_process("scheduler", "--port", "0")
        self.client = Client(
            scheduler_file=str(directory / "scheduler.json"), set_as_default=False, timeout=120
        )
        self.address = self.client.scheduler.address

    def ensure_workers(self, count):
        for _ in range(count - sum(worker.poll() is None for worker in self._workers.values())):
            # The thread count must match this process's, because it determines the summation order.
            worker = self._start_process("worker", "--no-nanny", "--nthreads", str(torch.get_num_threads()))
            self._workers[worker.pid] = worker
        self.client.wait_for_workers(count, timeout=120)
        self._pids = self.client.run(os.getpid)
        return self

    def kill_busy_worker(self):
        """Return whether a worker was processing a task."""
        for address, tasks in self.client.processing().items():
            if tasks:
                (worker := self._workers[self._pids[address]]).kill()
                worker.wait()
                return True
        return False

    def close(self):
        self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()

    def _start_process(self, role, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--scheduler-file", "scheduler.json"]
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.directory), "HF_HUB_OFFLINE": "1"}
        with self.log_path.open("ab") as log:
            process = subprocess.Popen(
                [*command, *_LOOPBACK_OPTIONS, *options],
                cwd=self.directory,
                env=environment,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process
