import os
import shutil
import tempfile


def pytest_configure(config):
    """Gives the whole run, its workers and subprocesses included, one empty cache."""
    if not hasattr(config, "workerinput"):
        cache = os.environ["JAXRL_GPU_CACHE"] = tempfile.mkdtemp(prefix="jaxrl-gpu-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
