"""Gives each attempt of a driver's job a group on a coordinator, and watches that group.

The coordinator is either embedded or external. An embedded one is a new child process of the driver
for each attempt. An external one runs elsewhere and is shared, so there each attempt has a group
name of its own: a task that outlives its attempt then neither joins nor blocks the next one.
"""

import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gangline._control.address import folder_of, with_tls
from gangline._control.errors import GroupAborted, JoinError
from gangline._control.routes import Refused, Untrusted, request
from gangline._control.settings import wants_tls
from gangline._control.trace_file import TraceFile
from gangline.launch._coordinator.embedded import Coordinator
from gangline.launch._coordinator.group_view import GroupView, read_group
from gangline.launch._coordinator.slowdowns import SlowdownWatch
from gangline.launch._coordinator.status_client import fetch_status
from gangline.launch._job.environment import inherited_liveness
from gangline.launch._supervision.silence import SilenceWatch
from gangline_coord.protocol import limits
from gangline_coord.protocol.access import check_token, read_token
from gangline_coord.protocol.status import FAILURE_PATH, JobFailure

_log = logging.getLogger("gangline.launch")

_REQUEST_TIMEOUT = 5.0  # seconds
_RESTART_TIMEOUT = 30.0  # seconds that a later attempt waits for an external coordinator
_RETRY_INTERVAL = 0.5


@dataclass(frozen=True, repr=False)  # no repr, since it holds the token
class Access:
    """The arguments by which every runner is told how to reach its coordinator."""

    address: str | None = None
    token: str | None = None
    tls: bool | None = None
    tls_ca: str | os.PathLike[str] | None = None


class Attempt:
    """One attempt's group, as the driver sees it. Any thread may call its methods."""

    def __init__(self, settings: dict[str, Any], embedded: Coordinator | None) -> None:
        self.settings = settings  # for the tasks' `join`
        # The driver may be unable to reach its own coordinator at the address that tasks use.
        self.own_address: str = embedded._own_address if embedded else settings["address"]
        self._embedded = embedded
        self._silence: SilenceWatch[int] = SilenceWatch(inherited_liveness())
        self._lock = threading.Lock()  # guards the watch

    def view(self) -> GroupView:
        """Returns the state of the group. Raises `OSError` if the coordinator does not answer."""
        settings = self.settings
        return read_group(self.own_address, settings["token"], settings["group"], settings["job"])

    def first_cause(self) -> GroupAborted | None:
        """Returns the failure that ended the last generation, or None if none is known."""
        if self._embedded:
            return self._embedded.first_cause(self.settings["group"], self.settings["job"])
        with contextlib.suppress(OSError):  # the tasks report a coordinator that is lost
            if verdict := self.view().verdict:
                return verdict.error()
        return None

    def frozen(self) -> GroupAborted | None:
        """Returns the error for a task that has frozen, if one has."""
        try:
            view = self.view()
        except OSError:
            return None
        if view.verdict:
            # After any other verdict the tasks still run, so they report it or recover from it.
            return view.verdict.error() if view.verdict.reason == "unresponsive" else None
        if self._embedded:  # it is suspended whenever its driver is, so it judges every silence
            return None
        with self._lock:
            rank = min(self._silence.frozen(view.silences_by_rank), default=None)
        if rank is None:
            return None
        seconds = view.silences_by_rank[rank].seconds
        message = f"rank {rank} has sent no heartbeat for {seconds:.1f} s: it is frozen or cut off"
        return GroupAborted(message, generation=view.generation, rank=rank, reason="unresponsive")


class Driver:
    """One job of a driver. With an address, its attempts use the external coordinator there."""

    def __init__(self, host: str, advertise: str | None, access: Access) -> None:
        self._tls = wants_tls(access.tls)
        address, token = _check(access, self._tls), access.token
        self.job_id = secrets.token_hex(4)
        self._host, self._advertise = host, advertise
        self._address = address
        self._token = (token or read_token(None)) if address else None
        self._trace = TraceFile.from_environment()  # one timeline for all attempts
        self._slowdowns = SlowdownWatch(_log.warning)

    @contextlib.contextmanager
    def attempt(self, number: int) -> Iterator[Attempt]:
        """Keeps a coordinator for the block. Raises `JoinError` if an external one is unusable."""
        job, embedded = f"{self.job_id}-{number}", None
        with contextlib.ExitStack() as stack:
            if self._address is None:
                embedded = Coordinator(self._host, advertise=self._advertise, tls=self._tls)
                embedded._trace = self._trace
                stack.enter_context(embedded)
                address, own_address = embedded.address, embedded._own_address
                token: str | None = embedded.token
                group = "default"
            else:
                address = own_address = self._address
                token, group = self._token, f"run-{job}"
                _reach(address, token, group, _RESTART_TIMEOUT if number else 0.0)
                if self._trace:
                    stack.callback(self._trace.save, address, token, job=job)
            stack.enter_context(self._slowdowns.watching(own_address, token, self.job_id))
            settings = {"address": address, "token": token, "group": group, "job": job}
            yield Attempt(settings | {"generation": number}, embedded)

    def report_failure(self, attempt: Attempt, cause: GroupAborted) -> None:
        """Puts the reason why the job has failed on an external coordinator's status page."""
        if self._address is None:
            return
        texts = str(cause.args[0]), cause.detail
        message, detail = (
            text.encode(errors="replace").decode()[-limits.MAX_TEXT :] for text in texts
        )
        failure = JobFailure(attempt.settings["group"], attempt.settings["job"], message, detail)
        with contextlib.suppress(OSError):
            request(self._address, self._token, FAILURE_PATH, object, timeout=1.0, body=failure)


def _check(access: Access, tls: bool) -> str | None:
    """Returns the address, with any `tls_ca` in it."""
    address, token = access.address, access.token
    if not isinstance(token, str | None):
        raise TypeError(f"token must be a string, not {type(token).__name__}")
    check_token(token)
    if address is None:
        for name, value in (("token", token), ("tls_ca", access.tls_ca)):
            if value is not None:
                raise ValueError(
                    f"{name} is for the coordinator at `address`, and no address is given"
                )
        return None
    if not isinstance(address, str):
        raise TypeError(f'address must be a string such as "HOST:PORT", not {address!r}')
    if folder_of(address) is not None:
        raise ValueError(
            f"address must be the HOST:PORT of `gangline serve`, not the folder {address!r}: "
            "a folder's coordinator runs in one of the tasks, and would be stopped with them"
        )
    return with_tls(address, tls, access.tls_ca)


def _reach(address: str, token: str | None, group: str, timeout: float) -> None:
    """Raises `JoinError` unless the coordinator accepts the token within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            fetch_status(address, token, group, timeout=_REQUEST_TIMEOUT)
            return
        except Untrusted as error:
            raise JoinError(str(error)) from None
        except Refused as error:
            raise JoinError(
                f"the coordinator at {address} refuses this job: {str(error).strip()} "
                "(give its token as `token`, or in GANGLINE_TOKEN)"
            ) from None
        except OSError as error:
            if time.monotonic() >= deadline:
                raise JoinError(
                    f"cannot reach a coordinator at {address}: {error.strerror or error}. "
                    "Start one with `gangline serve`, where the driver and the tasks can reach it"
                ) from None
        time.sleep(_RETRY_INTERVAL)
