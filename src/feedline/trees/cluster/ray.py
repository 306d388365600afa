"""Starts XGBoost's workers on Ray: one task each, in a placement group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from feedline.errors import WorkerError
from feedline.integrations.ray import connect
from feedline.trees.cluster.worker import WorkerTask
from feedline.trees.training.job import TrainingJob, WorkerSlot


class RayLauncher:
    def __init__(self, job: TrainingJob, timeout: float) -> None:
        self._ray: Any = connect()
        self._job, self._timeout = job, timeout
        self._gpus = int(job.device.startswith("cuda"))
        self.host: str = self._ray.util.get_node_ip_address()

    def _cpus_per_worker(self) -> int:
        """The most CPUs that every worker can get, of those that are free now."""
        ray, workers = self._ray, self._job.world_size
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        most = int(ray.available_resources().get("CPU", 0)) // workers
        fitting = (t for t in range(most, 0, -1) if sum(cpus // t for cpus in nodes) >= workers)
        return next(fitting, 1)

    @contextmanager
    def launch(self, work: WorkerTask) -> Iterator[Callable[[], BaseException | None]]:
        ray, workers = self._ray, self._job.world_size
        threads = max(0, int(self._job.plan.params.get("nthread", 0))) or self._cpus_per_worker()
        bundle = {"CPU": threads} | ({"GPU": 1} if self._gpus else {})
        # All or none: two runs that each held some of their workers would wait for ever.
        group = ray.util.placement_group([bundle] * workers, strategy="SPREAD")
        try:
            if not group.wait(self._timeout):
                free = {name: ray.available_resources().get(name, 0) for name in bundle}
                raise WorkerError(
                    f"train: Ray found no room for {workers} workers of {bundle} each within "
                    f'{self._timeout:g} s. It has {free} free. Lower workers or params["nthread"], '
                    "or raise timeout if the cluster is growing."
                )
            task = ray.remote(num_cpus=threads, num_gpus=self._gpus, max_retries=0)(_run_worker)
            shared, strategy = ray.put(work), ray.util.scheduling_strategies
            running = [
                task.options(
                    scheduling_strategy=strategy.PlacementGroupSchedulingStrategy(group, rank)
                ).remote(shared, WorkerSlot(rank, threads))
                for rank in range(workers)
            ]
            yield lambda: self._failure(running)
            ray.wait(running, num_returns=workers, timeout=self._timeout)
        finally:
            ray.util.remove_placement_group(group)

    def _failure(self, running: list[Any]) -> BaseException | None:
        ended, _ = self._ray.wait(running, num_returns=len(running), timeout=0)
        try:
            self._ray.get(ended)
        except self._ray.exceptions.RayError as error:
            failure: BaseException = error
            return failure
        return None


def _run_worker(work: WorkerTask, slot: WorkerSlot) -> None:
    work(slot)
