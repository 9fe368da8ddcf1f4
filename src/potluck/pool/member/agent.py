"""A member from joining to leaving: its link to the host, which it makes again whenever it is lost."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from potluck.net.membership.dialer import HOST_SILENCE_S
from potluck.net.membership.joining import Guest
from potluck.net.membership.messages import Leave, Welcome, expect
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
from potluck.progress import Reporter

_TICK_S, _RETRY_S = 0.05, 1.0


class Agent:
    def __init__(self, guest: Guest, resources: Resources, reporter: Reporter) -> None:
        self._guest, self._dialer, self._resources, self._note = guest, guest.dialer, resources, reporter.note
        self._worker = Worker()
        self._layer_manager = LayerManager(guest, self._worker, resources, reporter)
        self._record_key: str | None = None
        self._records = Records(guest.dialer.node, lambda _: self._record_key)
        self._mirror: Mirror | None = None
        self._offer: Offer | None = None

    def run(self, link: Link, welcome: Welcome) -> NoReturn:
        """Serve until Ctrl-C or a failure. Either way the host is told, so that the layers move at once."""
        self._link, self._leaving = link, False
        self._dialer.node.serve(self._layer_manager.handle)
        self._start(self._layer_manager.run)
        self._start(partial(self._stay_connected, welcome))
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

    def _stay_connected(self, welcome: Welcome) -> None:
        while True:
            try:
                with contextlib.closing(self._link):
                    self._follow_host(self._link, welcome)
            except LinkError as error:
                if self._leaving:
                    return
                self._note(f"Lost the host ({error}). Waiting for it to come back.")
            stream, welcome = self._dialer.redial("join", name=self._guest.joining.shown_name)
            self._link = Link(stream, silence_s=HOST_SILENCE_S)
            self._note("Joined again.")

    def _follow_host(self, link: Link, welcome: Welcome) -> NoReturn:
        if not self._mirror or self._mirror.description != welcome.description:
            welcome.description.check_quant(self._guest.joining.quant)
            self._mirror = self._guest.open_mirror(welcome.description)
            if self._offer:  # which was for another model
                self._layer_manager.release(self._mirror)
                self._offer = None
                self._resources = replace(self._resources, own_process=False)
        mirror, self._record_key = self._mirror, welcome.record_key
        skew_s = welcome.time - time.time()
        self._offer = self._offer or self._worker.call(partial(measure, self._dialer, mirror, self._resources))
        self._records.join(self._dialer.invite.identity)
        link.send(Offered(offer=self._offer, addresses=self._guest.addresses))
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
                link.send(report)
                told = report
