"""A member from joining to leaving: its link to the host, which it makes again whenever it is lost."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from potluck.net.membership.dialer import HOST_SILENCE_S, Dialer
from potluck.net.membership.messages import Description, Leave, Welcome, expect
from potluck.net.membership.mirror import Mirror
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError
from potluck.net.transport.records import LIFE_S, Records
from potluck.options import Resources
from potluck.planner.pool import Offer
from potluck.pool.member.layer_manager import LayerManager
from potluck.pool.member.offer import measure
from potluck.pool.member.worker import Worker
from potluck.pool.messages import Offered, Orders
from potluck.progress import Progress

_TICK_S, _RETRY_S = 0.05, 1.0


class Agent:
    def __init__(
        self, dialer: Dialer, name: str, addresses: Sequence[str], open_mirror: Callable[[Description], Mirror],
        resources: Resources, folder: Path, progress: Progress, note: Callable[[str], None],
    ) -> None:  # fmt: skip
        self._dialer, self._name, self._addresses = dialer, name, tuple(addresses)
        self._open_mirror, self._resources, self._note = open_mirror, resources, note
        self._worker = Worker()
        self._layer_manager = LayerManager(dialer, self._worker, resources, folder, progress, note)
        self._record_key: str | None = None
        self._records = Records(dialer.node, lambda _: self._record_key)
        self._mirror: Mirror | None = None
        self._offer: Offer | None = None

    def run(self, link: Link, welcome: Welcome) -> NoReturn:
        """Until Ctrl-C or a failure. Either way the host is told, so that the layers move at once."""
        self._link, self._leaving = link, False
        self._dialer.node.serve(self._layer_manager.handle)
        self._start(self._layer_manager.run)
        self._start(partial(self._stay, welcome))
        try:
            self._worker.run()
        finally:
            self._leaving = True
            self._link.end_with(Leave(), wait_s=0.3)

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._worker.fail(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _stay(self, welcome: Welcome) -> None:
        while True:
            try:
                with contextlib.closing(self._link):
                    self._attend(self._link, welcome)
            except LinkError as error:
                if self._leaving:
                    return
                self._note(f"Lost the host ({error}). Waiting for it to come back.")
            stream, welcome = self._dialer.redial("join", name=self._name)
            self._link = Link(stream, silence_s=HOST_SILENCE_S)
            self._note("Joined again.")

    def _attend(self, link: Link, welcome: Welcome) -> NoReturn:
        if not self._mirror or self._mirror.description != welcome.description:
            self._mirror = self._open_mirror(welcome.description)
            if self._offer:  # which was for another model
                self._layer_manager.let_go(self._mirror)
                self._offer, self._resources = None, replace(self._resources, own_process=False)
        mirror, skew_s, self._record_key = self._mirror, welcome.time - time.time(), welcome.record_key
        self._offer = self._offer or self._worker.call(partial(measure, self._dialer, mirror, self._resources))
        self._records.join(self._dialer.invite.identity)
        link.send(Offered(offer=self._offer, addresses=self._addresses))
        told, announced, announced_at = None, None, 0.0
        while True:
            if envelope := link.inbox.poll(_TICK_S):
                self._layer_manager.follow(mirror, expect(envelope.message, Orders))
            if self._worker.is_hung():
                self._note("This machine's computing has hung, so it has left the pool until that goes on.")
                link.end_with(Leave())
                while self._worker.is_hung():
                    time.sleep(_RETRY_S)
            report = self._layer_manager.report(mirror)
            if report.loaded != announced or time.monotonic() - announced_at > LIFE_S / 3:
                announced, announced_at = report.loaded, time.monotonic()
                self._records.announce(list(announced or ()), time.time() + skew_s)
                self._dialer.node.check()
            if report != told:
                link.send(told := report)
