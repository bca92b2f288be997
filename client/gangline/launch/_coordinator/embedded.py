"""The coordinator that a launcher or a driver starts for its own job.

It runs in a child process, so that a driver which holds the GIL cannot starve it.
"""

import contextlib
import os
import secrets
from functools import partial
from typing import Self

from gangline._control.address import Server
from gangline._control.errors import GroupAborted
from gangline._control.registry import registered
from gangline._control.settings import wants_tls
from gangline._control.spawn import open_listener, start_coordinator
from gangline._control.trace_file import TraceFile
from gangline.launch._coordinator.group_view import Verdict, read_group
from gangline.launch._process.files import unnamed_file
from gangline.launch._process.process import Process, describe_status

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for a listener on every address


class Coordinator:
    """Runs a coordinator with a fresh token for the length of a `with` block.

    It binds `host`, on a free port. `address` names `advertise` if that is given, and else `host`.
    The block starts at once, since members wait for the coordinator to answer. The coordinator
    dies with this process, however that ends and whichever thread started it.

    With `tls`, which defaults to GANGLINE_TLS, it makes a certificate that goes with its token, and
    all who join at `address` encrypt their traffic.

    If GANGLINE_TRACE names a file, a timeline of all its groups is written there as the block ends.
    """

    address: str
    token: str
    _port = 0

    def __init__(
        self, host: str = "127.0.0.1", *, advertise: str | None = None, tls: bool | None = None
    ) -> None:
        self._tls = wants_tls(tls)
        self._host = host
        self._advertise = advertise or host
        self.token = secrets.token_urlsafe(24)
        self._trace = TraceFile.from_environment()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(open_listener(self._host, self._port))
            host, port = listener.getsockname()[:2]
            self.address = str(Server.of_job(self._advertise, port, tls=self._tls))
            self._own_address = str(Server.of_job(_LOOPBACK.get(host, host), port, tls=self._tls))
            self._log = stack.enter_context(unnamed_file())
            start = partial(Process, output=self._log)
            trace = self._trace.path if self._trace else None
            self._process = start_coordinator(
                start, listener, self.token, trace=trace, tls=self._tls
            )
            stack.callback(self._process.wait)
            stack.callback(self._process.kill)
            stack.enter_context(registered(self._own_address, self.token))
            if self._trace:
                stack.callback(self._trace.save, self._own_address, self.token)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def first_cause(self, group: str, job: str | None = None) -> GroupAborted | None:
        """Returns the failure that ended the group's last generation, or None if none is known.

        With `job`, only that job's generations count. The coordinator's own death is a cause too.
        """
        if self._process.poll() is not None:
            return self._wait_for_exit().error()
        try:
            verdict = read_group(self._own_address, self.token, group, job).verdict
        except OSError:
            return None
        return verdict.error() if verdict else None

    def _wait_for_exit(self) -> Verdict:
        """Waits for the coordinator's process to end, and describes how it did."""
        status = self._process.wait()
        message = f"the embedded coordinator at {self.address} {describe_status(status)}"
        if status <= 0:
            return Verdict("coordinator", message)
        log = os.pread(self._log.fileno(), 4000, 0).decode(errors="replace")
        return Verdict("coordinator", message, log)
