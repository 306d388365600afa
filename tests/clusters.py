"""A real Ray cluster of several nodes, a Spark session and a Dask cluster, all on this machine.

Each is slow to start, so a test process starts it once, however many files import its fixture:

    from clusters import ray_cluster  # noqa: F401

Workers cannot import test files. Send them lambdas and nested functions, which go by value.
"""

import gc
import logging
import os
import sys
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

NODES, CPUS_A_NODE = 2, 2
_OBJECT_STORE_BYTES = 200 << 20
_SPARK_DAEMON = Path(__file__).parent / "trees/cluster/daemon"
_STARTED = pytest.StashKey[dict]()


@pytest.fixture(scope="session")
def ray_cluster(pytestconfig):
    """A `ray.cluster_utils.Cluster` that this process is connected to.

    Leave it as you found it: end your actors, and remove only nodes from `add_ray_node`.
    """
    return _once(pytestconfig, _ray)


@pytest.fixture(scope="session")
def spark(pytestconfig):
    """A `SparkSession` with two slots."""
    return _once(pytestconfig, _spark)


@pytest.fixture(scope="session")
def dask_client(pytestconfig):
    """A `distributed.Client` with two worker processes. It is not Dask's default scheduler."""
    return _once(pytestconfig, _dask)


def add_ray_node(cluster, num_cpus=CPUS_A_NODE, **options):
    with _unclosed_files_ignored():
        return cluster.add_node(
            num_cpus=num_cpus, object_store_memory=_OBJECT_STORE_BYTES, **options
        )


def kill_ray_node(cluster, node):
    with _unclosed_files_ignored():
        cluster.remove_node(node, allow_graceful=False)


def _once(config, start):
    # pytest takes each import of a fixture for a new fixture, with a session of its own.
    started = config.stash.setdefault(_STARTED, {})
    if start not in started:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        started[start] = stack.enter_context(start())
    return started[start]


@contextmanager
def _unclosed_files_ignored():
    """These engines leave their log files to the collector, which would fail some later test."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
        gc.collect()


@contextmanager
def _ray():
    # On a busy machine a healthy worker or node can be slow to answer.
    os.environ["RAY_worker_register_timeout_seconds"] = "180"  # noqa: SIM112
    os.environ["RAY_raylet_start_wait_time_s"] = "120"  # noqa: SIM112
    # Ray runs its workers at a niceness of 15, where the tests that run beside these starve them.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        quick_to_miss_a_node = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        add_ray_node(cluster, include_dashboard=False, _system_config=quick_to_miss_a_node)
        for _ in range(NODES - 1):
            add_ray_node(cluster)
        with _unclosed_files_ignored():
            ray.init(address=cluster.address, logging_level=logging.ERROR, log_to_driver=False)
        yield cluster
    finally:
        with _unclosed_files_ignored():
            ray.shutdown()
            cluster.shutdown()


@contextmanager
def _spark():
    os.environ["PYSPARK_PYTHON"] = sys.executable
    with _unclosed_files_ignored():
        from pyspark.sql import SparkSession

        session = (
            SparkSession.builder.master("local[2]")
            .config("spark.driver.host", "127.0.0.1")
            .config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
            .config("spark.executorEnv.PYTHONPATH", str(_SPARK_DAEMON))
            .config("spark.python.daemon.module", "preloading_daemon")
            .config("spark.sql.shuffle.partitions", "2")
            .config("spark.ui.enabled", "false")
            .config("spark.ui.showConsoleProgress", "false")
            .getOrCreate()
        )
    session.sparkContext.setLogLevel("OFF")
    try:
        yield session
    finally:
        with _unclosed_files_ignored():
            session.stop()


@contextmanager
def _dask():
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
