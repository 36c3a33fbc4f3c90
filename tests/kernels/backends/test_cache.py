from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_gpu.kernels import fuse
from jaxrl_gpu.kernels.backends import base, cache
from jaxrl_gpu.kernels.backends.cpu import native
from jaxrl_gpu.kernels.primitive import Program
from tests.kernels.compare import on_kernel


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXRL_GPU_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def test_the_default_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("JAXRL_GPU_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.cache_dir() == tmp_path / "xdg/jaxrl-gpu"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.cache_dir() == tmp_path / ".cache/jaxrl-gpu"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_reads_as_missing(damage, entries):
    cache.write("a", b"data")
    assert cache.read("a") == b"data"
    (entries / "a").write_bytes(damage((entries / "a").read_bytes()))
    assert cache.read("a") is None


def test_an_entry_under_another_name_reads_as_missing(entries):
    cache.write("a", b"data")
    (entries / "a").rename(entries / "b")
    assert cache.read("a") is None and cache.read("b") is None


def test_concurrent_writers_never_show_part_of_an_entry(entries):
    payloads = [bytes([k]) * 200_000 for k in range(4)]

    def write_and_read(payload):
        cache.write("a", payload)
        return cache.read("a") in payloads

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, payloads * 25))
    assert [path.name for path in entries.iterdir()] == ["a"]


def test_kernels_work_where_the_cache_cannot_be_written(entries):
    entries.write_text("a file in the directory's place, which stops even root")
    assert on_kernel(lambda x: x + 4711, np.int32([1])).tolist() == [4712]


def test_threads_may_compile_and_run_one_function_together():
    run = jax.vmap(fuse(lambda x: x * 4713))
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda n: int(run(np.ones(n, "int32")).sum()), range(50_000, 50_004)))
    assert sums == [4713 * n for n in range(50_000, 50_004)]


def test_an_expansion_is_reused_until_the_code_or_its_data_changes(monkeypatch):
    expanded, expand = [], base.expand
    monkeypatch.setattr(base, "expand", lambda *args: expanded.append(1) or expand(*args))
    table, x = np.arange(2000, dtype="float32"), np.float32([1])

    def result(combine):
        return on_kernel(lambda x: jax.jit(lambda x: combine(x, table)[1000])(x), x).item()

    assert [result(jnp.add), result(jnp.add), len(expanded)] == [1001, 1001, 1]
    assert result(jnp.subtract) == -999
    table = np.where(table == 1000, 5, table)  # in the middle, which a printed array leaves out
    assert result(jnp.add) == 6


def test_the_name_follows_the_content_the_cpu_and_llvm(monkeypatch):
    def name(function, label="f"):
        return Program(function, (1.0,), label).kernel("cpu").name

    names = [name(lambda x: x + 2), name(lambda x: x + 3)]
    assert name(lambda y: y + 2, "g") == names[0]
    host = native.processor()._replace(features="")
    monkeypatch.setattr(native, "processor", lambda: host)
    names.append(name(lambda x: x + 2))
    monkeypatch.setattr(native.llvm, "llvm_version_info", (99, 0, 0))
    names.append(name(lambda x: x + 2))
    assert len(set(names)) == 4
