"""Produces training examples in this process or in subprocesses, which do not import PyTorch."""

import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from lesionfield.training.examples import EXAMPLES_PER_SCENE, ROW_CHANNEL_COUNT, SceneSampler, write_examples
from lesionfield.training.scenes.sampling import RandomSampler

Consumer = Callable[[np.ndarray, np.ndarray], None]
"""Receives rows of examples, and each row's `has_lesion` and `fold`. It must copy them."""
Poll = Callable[[Consumer, bool], None]
"""Passes the finished examples to a consumer. The flag makes it block until there are some."""

_SCENES_PER_CHUNK = 2
_CHUNKS_PER_WORKER = 3
_CHUNK_ROW_COUNT = _SCENES_PER_CHUNK * EXAMPLES_PER_SCENE
_SHARED_MEMORY, _MIN_SHARED_BYTES = Path("/dev/shm"), 2**32
_WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # glibc would otherwise map and unmap every temporary array.
    **dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**30)),
}


def _make_chunk_dtype(side: int) -> np.dtype:
    row_shape = (_CHUNK_ROW_COUNT, ROW_CHANNEL_COUNT, *(side // 2,) * 3)
    return np.dtype([("rows", np.int16, row_shape), ("labels", np.float32, (_CHUNK_ROW_COUNT, 2))])


def _fill_chunk(rng: RandomSampler, sample_scene: SceneSampler, chunk: np.ndarray) -> None:
    for start in range(0, _CHUNK_ROW_COUNT, EXAMPLES_PER_SCENE):
        scene, rows = sample_scene(rng), slice(start, start + EXAMPLES_PER_SCENE)
        write_examples(rng, scene, chunk["rows"][rows])
        chunk["labels"][rows] = scene.has_lesion, scene.fold


@contextmanager
def start_producers(sample_scene: SceneSampler, side: int, seed: int, worker_count: int) -> Iterator[Poll]:
    """Yield the function that polls for examples. If `worker_count` is 0, a blocking poll produces them."""
    if not worker_count:
        rng, chunk = RandomSampler(seed), np.zeros((), _make_chunk_dtype(side))

        def produce(consume: Consumer, block: bool) -> None:
            if block:
                _fill_chunk(rng, sample_scene, chunk)
                consume(chunk["rows"], chunk["labels"])

        yield produce
        return

    has_space = _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free > _MIN_SHARED_BYTES
    with ExitStack() as stack:
        parent = _SHARED_MEMORY if has_space else None
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True))
        )
        (directory / "sampler").write_bytes(pickle.dumps((sample_scene, side, seed)))
        shape = (worker_count, _CHUNKS_PER_WORKER)
        chunks = np.memmap(directory / "chunks", _make_chunk_dtype(side), "w+", shape=shape)
        finished: queue.SimpleQueue[tuple[subprocess.Popen[bytes], int, bytes]] = queue.SimpleQueue()

        def listen(worker: subprocess.Popen[bytes], index: int) -> None:
            assert worker.stdout is not None
            for message in iter(lambda: worker.stdout.read(1), b""):  # type: ignore[union-attr]
                finished.put((worker, index, message))
            finished.put((worker, index, b""))

        def poll(consume: Consumer, block: bool) -> None:
            for _ in range(max(finished.qsize(), block)):
                worker, index, message = finished.get()
                if not message:
                    raise RuntimeError(f"Training worker {index} exited with status {worker.wait()}.")
                consume(chunks["rows"][index, message[0]], chunks["labels"][index, message[0]])
                request(worker, message)

        def request(worker: subprocess.Popen[bytes], slots: bytes) -> None:
            assert worker.stdin is not None
            worker.stdin.write(slots)

        for index in range(worker_count):
            command = [sys.executable, "-m", __name__, str(directory), str(index)]
            worker = subprocess.Popen(
                command,
                0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _WORKER_ENVIRONMENT,
            )
            listener = threading.Thread(target=listen, args=(worker, index), daemon=True)
            stack.enter_context(worker)
            stack.callback(listener.join)
            stack.callback(worker.kill)
            request(worker, bytes(range(_CHUNKS_PER_WORKER)))
            listener.start()
        yield poll


def _run_worker(directory: Path, index: int) -> None:
    """For each byte on standard input, fill the chunk with that index and echo the byte."""
    sample_scene, side, seed = pickle.loads((directory / "sampler").read_bytes())
    chunks = np.memmap(directory / "chunks", _make_chunk_dtype(side), "r+").reshape(-1, _CHUNKS_PER_WORKER)
    rng = RandomSampler([seed, index])
    while message := os.read(0, 1):
        _fill_chunk(rng, sample_scene, chunks[index, message[0]])
        os.write(1, message)


if __name__ == "__main__":
    _run_worker(Path(sys.argv[1]), int(sys.argv[2]))
