"""Python runs this at start-up under `simulated_gpu.environment()`: importing torch then brings the simulated GPU."""

import atexit
import json
import os
import sys
from importlib.machinery import PathFinder


class _AfterTorch:
    """Waits for the import, because most of Ray's processes never need torch."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_simulate(module):
            execute(module)
            from simulated_gpu import Card, simulated_gpu

            self.simulation = simulated_gpu(Card(**json.loads(os.environ["SIMULATED_GPU"])))
            atexit.register(_fail_on_faults, self.simulation.__enter__())

        spec.loader.exec_module = execute_and_simulate
        return spec


def _fail_on_faults(gpu):
    if gpu.faults:
        print("The simulated GPU caught:", *gpu.faults, sep="\n", file=sys.stderr, flush=True)
        os._exit(70)


sys.meta_path.insert(0, _AfterTorch())
