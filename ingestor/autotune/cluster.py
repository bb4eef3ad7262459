"""Worker pools on a Ray cluster: one for each GPU, or for each core where the device is `cpu`."""

import hashlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ingestor.backends import Device, DeviceError, find_device, list_devices
from ingestor.backends.built_in import built_in_files
from ingestor.backends.child import temporary_folder
from ingestor.backends.program import SUPPORT, is_built_in
from ingestor.trial import Outcome
from ingestor.trial.fingerprints import DeviceKind
from ingestor.trial.pool import Job, WorkerPool
from umd.files.disk import write_atomically
from umd.files.errors import UkdError, install_hint

try:
    import ray
except ImportError:
    raise UkdError(f"--ray needs Ray; {install_hint('ray')}") from None

# How long a pool may take to start, or to come back after it was lost.
_START_SECONDS = 60
# Ray keeps a large result on the node that made it, and so can lose it with that node.
_LOSSES = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)
# The variables that choose a driver's devices. The first that is set counts.
_VISIBLE_DEVICES = {
    "hip": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "cuda": ("CUDA_VISIBLE_DEVICES",),
}


@contextmanager
def cluster_pools(address: str, on_cpu: bool, cores: int | None, timeout: float | None) -> Iterator[list["RemotePool"]]:
    """The cluster's pools, each with `cores` cores. Those that cannot start in time are done without."""
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UkdError(f"cannot join the Ray cluster at {address}: {error}") from None
    pools: list[RemotePool] = []
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        with_gpus = [] if on_cpu else [node for node in nodes if node.get("GPU")]
        cores_per_gpu = [int(node.get("CPU", 0) / node["GPU"]) for node in with_gpus]
        cores = cores or max(min(cores_per_gpu, default=1), 1)
        count = sum(int(node["GPU"]) for node in with_gpus) or sum(int(node.get("CPU", 0)) // cores for node in nodes)
        options = {"num_cpus": cores, "num_gpus": int(bool(with_gpus)), "max_concurrency": cores + 4}
        host = ray.remote(max_restarts=-1, **options)(_Host)
        actors = [host.remote(bool(with_gpus), cores, timeout) for _ in range(count)]
        greetings = [actor.greet.remote() for actor in actors]
        ready, _ = ray.wait(greetings, num_returns=count, timeout=_START_SECONDS) if actors else ([], [])
        for actor, greeting in zip(actors, greetings, strict=True):
            if greeting in ready:
                pools.append(RemotePool(actor, greeting))
            else:
                ray.kill(actor)
        if not pools:
            raise UkdError(f"the Ray cluster at {address} has no room for an actor with {cores} CPUs")
        # Ray prints its news of lost workers, which must not land in a JSON report.
        with redirect_stdout(sys.stderr):
            yield pools
    finally:
        for pool in pools:
            pool.close()
        ray.shutdown()


class RemotePool:
    """A pool on the cluster. A problem's outcomes arrive together. If it dies, Ray restarts it on any node."""

    def __init__(self, actor: Any, greeting: Any) -> None:
        self._actor = actor
        self._is_closed = False
        self._calls: list[threading.Thread] = []
        try:
            self.device_kind, self.slots, headers = _get(greeting)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise UkdError(f"ukd does not start on a node of the cluster; is it installed there? {cause}") from None
        if headers != _installed_digest():
            raise UkdError("a node of the cluster has another version of ukd than this machine has")

    def measure(self, job: Job) -> Iterator[tuple[int, Outcome]]:
        self._calls = [*filter(threading.Thread.is_alive, self._calls), threading.current_thread()]
        sent = {file: file.read_bytes() for file in (*job.files, *job.imports) if not is_built_in(file)}
        places = {launch.code.path: launch.code.path.resolve() for r in job.recipes.values() for launch in r.launches}
        # Ours are there already, under that node's own path.
        places = {path: Path(real.name) if is_built_in(real) else real for path, real in places.items()}
        try:
            yield from _get(self._actor.measure.remote(job, sent, places))
        except _LOSSES:
            self._await_restart()
            raise CancelledError("its actor on the cluster was lost, again and again") from None

    def close(self) -> None:
        self._is_closed = True
        with suppress(ray.exceptions.RayError):
            ray.get(self._actor.close.remote(), timeout=5)
        ray.kill(self._actor)
        # Ray must not be shut down under a call.
        for thread in self._calls:
            thread.join(5)

    def _await_restart(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and not self._is_closed:
            with suppress(ray.exceptions.RayError):
                if ray.get(self._actor.greet.remote(), timeout=1)[0] == self.device_kind:
                    return
            time.sleep(0.2)
        self.slots = 0


class _Host:
    """A pool as a Ray actor. An error is returned, since Ray would wrap one that is raised."""

    def __init__(self, on_gpu: bool, cores: int, timeout: float | None) -> None:
        self._resources = ExitStack()
        self._mirror = self._resources.enter_context(temporary_folder())
        self._greeting: tuple[DeviceKind, int, str] | UkdError
        try:
            device = assigned_gpu() if on_gpu else find_device("cpu")
            self._pool = self._resources.enter_context(WorkerPool([device.name], cores, self._mirror, timeout))
            self._greeting = (self._pool.device_kind, self._pool.slots, _installed_digest())
        except UkdError as error:
            self._greeting = error

    def greet(self) -> tuple[DeviceKind, int, str] | UkdError:
        return self._greeting

    def measure(
        self, job: Job, sent: dict[Path, bytes], places: dict[Path, Path]
    ) -> list[tuple[int, Outcome]] | Exception:
        def here(path: Path) -> Path:
            return self._mirror.joinpath(*path.parts[1:]) if path.is_absolute() else built_in_files()[path.name]

        try:
            for path, content in sent.items():
                here(path).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(here(path), content)
            recipes = {}
            for key, recipe in job.recipes.items():
                moved = [replace(x, code=replace(x.code, path=here(places[x.code.path]))) for x in recipe.launches]
                recipes[key] = replace(recipe, launches=tuple(moved))
            return list(self._pool.measure(job._replace(recipes=recipes, imports=tuple(map(here, job.imports)))))
        except (CancelledError, UkdError, OSError, MemoryError) as error:
            return error

    def close(self) -> None:
        self._resources.close()


def assigned_gpu() -> Device:
    """The GPU that Ray gave this actor. Ray hides the others, unless a `RAY_EXPERIMENTAL_NOSET_` variable is set."""
    devices = list_devices()
    gpus = [device for device in devices[:-1] if device.target.backend == devices[0].target.backend]
    if not gpus:
        raise DeviceError("ukd cannot use the GPU of a node of the cluster; run `ukd devices` there")
    if len(gpus) == 1:
        return gpus[0]
    assigned = str(ray.get_gpu_ids()[0])
    # Ray's id is an entry of the list of visible devices, and the driver counts the entries from 0.
    lists = (os.environ.get(name) for name in _VISIBLE_DEVICES[gpus[0].target.backend])
    visible = next(filter(None, lists), ",".join(map(str, range(len(gpus))))).split(",")
    if assigned not in visible[: len(gpus)]:
        raise DeviceError(f"Ray gave an actor the GPU {assigned}, and the actor sees only {','.join(visible)}")
    return gpus[visible.index(assigned)]


def _get(reference: Any) -> Any:
    result = ray.get(reference)
    if isinstance(result, Exception):
        raise result
    return result


def _installed_digest() -> str:
    files = [*built_in_files().values(), *sorted(SUPPORT.glob("*.h"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
