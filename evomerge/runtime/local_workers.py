"""Workers in child processes of this one. They talk through pipes, and so open no port."""

import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch

from evomerge.logs import quiet_libraries
from evomerge.runtime.pool import POLL_SECONDS, WorkerResources
from evomerge.runtime.worker import Reply, Worker


def local_resources(count: int, device: str) -> WorkerResources:
    """Returns so many workers on this machine, each with a GPU or a share of the cores."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(count)]
    threads = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else max(1, torch.get_num_threads() // count)
    return WorkerResources(count, device, threads, lambda rank: ProcessWorker(gpus[rank] if device == "cuda" else ""))


class ProcessWorker:
    """Starts a worker in a child process that sees only the given GPU, and passes calls to it."""

    def __init__(self, gpu: str) -> None:
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "PYTHONPATH": os.pathsep.join(sys.path)}
        # In a session of its own, so that Ctrl-C reaches only the search, which then stops its workers.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables, start_new_session=True,
        )  # fmt: skip
        self._reply, self._beats, self._ended = Future[Reply](), list[int](), Future[None]()
        threading.Thread(target=self._listen, daemon=True).start()

    def submit(self, method: str, *arguments: Any) -> Future[Reply]:
        """Starts a call, and returns at once. If the process has ended, or ends, the call fails."""
        self._reply = reply = Future[Reply]()
        message = pickle.dumps((method, *arguments))

        def send() -> None:  # in a thread, because a worker that hangs would block a full pipe
            with suppress(OSError, ValueError):
                self._process.stdin.write(message)
                self._process.stdin.flush()

        threading.Thread(target=send, daemon=True).start()
        if self._ended.done():
            self._fail(reply)
        return reply

    def heartbeat(self) -> int | None:
        """Returns the worker's latest heartbeat, or None if none has come since the last call."""
        beats, self._beats = self._beats, []
        return beats[-1] if beats else None

    def kill(self) -> None:
        """Ends the process."""
        self._process.kill()
        self._ended.result()

    def _listen(self) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._process:
            while True:
                if isinstance(message := pickle.load(self._process.stdout), Reply):
                    self._reply.set_result(message)
                else:
                    self._beats = [message]
        self._ended.set_result(None)
        self._fail(self._reply)

    def _fail(self, reply: Future[Reply]) -> None:
        with suppress(Exception):  # it has its result already
            reply.set_exception(ChildProcessError(f"exit status {self._process.poll()}"))


def _serve() -> None:
    quiet_libraries()
    worker, lock, replies = Worker(), threading.Lock(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not mix with the replies

    def send(message: Any) -> None:
        try:
            with lock:
                pickle.dump(message, replies)
                replies.flush()
        except OSError:  # the search has been killed
            os._exit(1)

    def beat() -> None:
        while True:
            send(worker.heartbeat())
            time.sleep(POLL_SECONDS)

    threading.Thread(target=beat, daemon=True).start()
    with suppress(EOFError):
        while True:
            send(worker.call(*pickle.load(sys.stdin.buffer)))
    os._exit(0)


if __name__ == "__main__":
    _serve()
