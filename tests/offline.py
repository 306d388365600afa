"""Settings that keep Ray, Spark, S3 clients and `datasets` from calling outside addresses.

Left alone, they ask cloud metadata services and report usage. Tests and benchmarks call
`stay_local` before they import any of them, and their child processes inherit the settings.
"""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

SETTINGS = {
    "AWS_ACCESS_KEY_ID": "test",  # Without keys, obstore asks the metadata service for some.
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_REGION": "us-east-1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "SPARK_LOCAL_IP": "127.0.0.1",
}


def stay_local():
    os.environ.update(SETTINGS)
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [direct, "127.0.0.1,localhost"]))
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    # Ray skips its search for a cloud provider only if this file is in the home folder.
    home = tempfile.mkdtemp(prefix="feedline-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = home
