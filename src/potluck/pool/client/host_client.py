"""A client's link to the host, which says where the layers are. It is made again whenever it is lost."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from potluck.errors import PotluckError, StateLostError
from potluck.net.membership.dialer import HOST_SILENCE_S, Dialer, first_contact
from potluck.net.membership.messages import expect
from potluck.net.transport.invite import Invite
from potluck.net.transport.link import Inbox, Link
from potluck.net.transport.message import LinkError
from potluck.net.transport.node import OPEN_S
from potluck.net.transport.stream import on_error
from potluck.planner.pool import ReplicaWork
from potluck.pool.client.ring import Ring
from potluck.pool.messages import Claim, Route
from potluck.progress import Reporter

# How long to wait for a pool that has no members, no host, or members that cannot be reached.
_FIRST_PATIENCE_S, _PATIENCE_S, _TRAINING_PATIENCE_S = 2.0, 60.0, 600.0
_MOST_FAILURES = 5  # in a row, at one place
_RETRY_S, _REFUSED_RETRY_S = 0.25, 60.0


class HostClient:
    """Follows the host's route through the members. Unless it `is_patient`, it refuses a pool that cannot be used."""

    def __init__(self, invite: Invite, reporter: Reporter, is_patient: bool = False) -> None:
        self.dialer = Dialer(invite)
        self.note, self._progress = reporter.note, reporter.progress
        self._lock = threading.Lock()
        self._watching: tuple[str, Inbox] | None = None
        self._fatal: PotluckError | None = None
        self._host_lost = ""  # the reason, while it is
        self._claims = self._closed = False
        self._replica: ReplicaWork | None = None
        self.on_wait: Callable[[], None] = lambda: None  # which may raise, to end a wait for the layers
        self.is_patient = is_patient  # to wait without limit, even for a member that cannot take its layers
        self._failures: list[object] = []  # the place of each of the latest
        with first_contact(), on_error(self.close):
            stream, welcome = self.dialer.dial("use")
            self.description = welcome.description
            self._link = Link(stream, silence_s=HOST_SILENCE_S)
            self.route = expect(self._link.inbox.get(OPEN_S).message, Route)
            threading.Thread(target=self._follow, name="potluck-host-client", daemon=True).start()
            if not is_patient:
                self._check_usable()

    def claim(self, wanted: bool = True, replica: ReplicaWork | None = None) -> None:
        """Take the whole pool, to train. Other clients wait until it is given back."""
        self._claims, self._replica = wanted, replica
        with contextlib.suppress(LinkError):
            self._link.send(Claim(wanted=wanted, replica=replica))

    def connect(self, layers: int, prepare: Callable[[Ring], None]) -> Ring:
        """Wait for the layers, and open and `prepare` a ring through them. Its inbox is ended if they move."""
        patience_s = _TRAINING_PATIENCE_S if self._claims else _PATIENCE_S
        stuck_since = None
        try:
            while True:
                with self._lock:
                    route, inbox = self.route, Inbox()
                    self._watching = route.version, inbox
                if self._fatal:
                    raise self._fatal
                self.on_wait()
                problem = self._host_lost or route.problem
                if route.hops and route.training == ("yours" if self._claims else "no"):
                    try:
                        ring = Ring(self.dialer, route, inbox, layers)
                        with on_error(ring.close):
                            prepare(ring)
                        return ring
                    except LinkError as error:
                        problem = self._host_lost or f"cannot use the pool: {error}"
                    except PotluckError as error:
                        if not self.is_patient:
                            raise
                        self._wait_out(route, error)
                stuck_since = (stuck_since or time.monotonic()) if problem else None
                if stuck_since and time.monotonic() - stuck_since > patience_s and not self.is_patient:
                    raise PotluckError(f"{problem}.")
                self._show(route, problem)
                time.sleep(_RETRY_S if problem else _RETRY_S / 5)
        finally:
            self._progress("", 1, 1)

    def overview(self, has_ring: bool = False) -> dict[str, Any]:
        """For the page, from any thread: the members, and why they cannot be used now. A ring outlasts the host."""
        route = self.route
        sizes = {"name", "resident_bytes", "paged_bytes"}
        members = [hop.model_dump(include=sizes) | {"layers": [*range(*hop.layers)]} for hop in route.hops]
        if self._fatal:
            problem = str(self._fatal).removesuffix(".")
        elif self._host_lost and not has_ring:
            problem = self._host_lost
        elif route.training == "another's":
            problem = "the pool is training"
        elif not route.hops:
            problem = route.problem or "a member of the pool is away, or is loading its layers"
        else:
            problem = ""
        return {"members": members, "problem": problem}

    def lost(self, place: object, error: LinkError) -> PotluckError:
        """What to raise when a ring has broken: an error to recover from, unless that keeps happening at one place."""
        self._failures = [*(one for one in self._failures if one == place), place]
        if len(self._failures) < _MOST_FAILURES:
            return StateLostError(str(error))
        self._failures = []
        return PotluckError(f"the pool keeps failing ({error}). Its host can remove a member with `potluck members`.")

    def close(self) -> None:
        if self._claims:
            self._link.end_with(Claim(wanted=False), wait_s=0.3)
        self._closed = True
        self.dialer.close()

    def _check_usable(self) -> None:
        deadline = time.monotonic() + _FIRST_PATIENCE_S
        while self.route.problem or self.route.training == "another's":
            if time.monotonic() > deadline:
                raise PotluckError(f"{self.route.problem or 'the pool is training. Try again when that has ended'}.")
            time.sleep(0.05)

    def _wait_out(self, route: Route, refusal: PotluckError) -> None:
        """Wait until the layers move, or until the member's trouble may have been mended."""
        self.note(f"Waiting for the pool to change: {refusal}")
        deadline = time.monotonic() + _REFUSED_RETRY_S
        while self.route.version == route.version and time.monotonic() < deadline and not self._fatal:
            self.on_wait()
            time.sleep(_RETRY_S)

    def _show(self, route: Route, problem: str) -> None:
        if self._host_lost:
            self._progress("Waiting for the host to come back", 0, 0)
        elif problem or route.training == "another's":
            self._progress(f"Waiting: {problem}" if problem else "Waiting for a training run to end", 0, 0)
        else:
            self._progress("Waiting for the pool's members to load their layers", min(99, int(100 * route.done)), 100)

    def _follow(self) -> None:
        try:
            while not self._closed:
                try:
                    self._take(expect(self._link.inbox.get().message, Route))
                except LinkError as error:
                    self._host_lost = f"the host has gone ({error})"
                    self._link.close()
                    if not self._closed:
                        self._redial()
        except PotluckError as error:
            with self._lock:
                self._fatal = error
                if self._watching:
                    self._watching[1].end(LinkError(str(error)))

    def _take(self, route: Route) -> None:
        with self._lock:
            self.route, self._host_lost = route, ""
            if self._watching and self._watching[0] != route.version:
                self._watching[1].end(LinkError("the pool's layers have moved"))

    def _redial(self) -> None:
        """Closing the client stops the daemon, which ends the dialer's retries with an error."""
        stream, welcome = self.dialer.redial("use")
        self._link = Link(stream, silence_s=HOST_SILENCE_S)
        if welcome.description != self.description:
            raise PotluckError("the host has restarted with another model or --quant. Run the command again.")
        if self._claims:
            self.claim(replica=self._replica)
