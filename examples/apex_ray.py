"""The Ray that `apex.py` runs on: a cluster of yours, or a local one that keeps to this machine."""

import contextlib
import os
import site
import tempfile
from pathlib import Path
from unittest import mock

import ray
from ray._private import ray_constants


@contextlib.contextmanager
def cluster(address, cpus):
    """Joins the Ray at `address`. With None it starts one that has room for `cpus` processes, whatever the cores."""
    if address is not None:
        with ray.init(address) as context:
            yield context
        return
    with tempfile.TemporaryDirectory() as home:
        # Even with usage reports off, Ray asks the clouds' metadata servers where it runs, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # on Linux too, Ray then listens on loopback alone
        }
        with (
            mock.patch.dict(os.environ, settings),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # this process read it at import
            ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=2**29) as context,
        ):
            yield context
