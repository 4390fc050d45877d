"""Running Python in processes of their own, with a log and a deadline."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress


class CheckFailed(Exception):
    """A command failed, or gave a wrong result."""


class OutOfTime(Exception):
    """The deadline has passed."""


class Commands:
    """Runs the commands of one step, and keeps their output in one log."""

    def __init__(self, log, deadline, variables, simulation):
        self._log, self._deadline, self._variables, self._simulation = log, deadline, variables, simulation
        log.write_text("")

    def run(self, arguments, simulated=True, while_waiting=lambda: None):
        """Runs Python with these arguments, and returns its output. Nothing that it starts outlives it."""
        start, variables = self._log.stat().st_size, self._variables | (self._simulation if simulated else {})
        with self._log.open("a") as log:
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, start_new_session=True)
        try:
            while process.poll() is None:
                if time.monotonic() > self._deadline:
                    raise OutOfTime
                time.sleep(0.25)
                while_waiting()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output = self._log.read_bytes()[start:].decode(errors="replace")
        if process.returncode:
            raise CheckFailed(output[-6000:])
        return output
