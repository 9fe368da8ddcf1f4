"""The host's side of groups: it seats each member that offers an update, and has a thread for each group's merger."""

from potluck.net.membership.messages import Done, Refusal, expect
from potluck.net.transport.link import Link
from potluck.net.transport.stream import start_thread
from potluck.volunteer.groups.grouping import Group
from potluck.volunteer.groups.messages import AskRoot, Root, Seat, Uploaded, Via
from potluck.volunteer.host.supervisor import TICK_S, Member, Supervisor, Tools
from potluck.volunteer.messages import Delivery
from potluck.volunteer.tasks import Task


class Groups:
    def __init__(self, tools: Tools) -> None:
        self._tools, self._coordinator = tools, tools.coordinator
        self._state, self._lock = tools.coordinator.state, tools.coordinator.lock
        self._grouping = tools.coordinator.grouping
        self._supervisors: dict[Group, Supervisor] = {}

    def deliver(self, link: Link, task: Task, delivery: Delivery) -> bool:
        """Take an update through a group. Return False if the host is to receive it instead."""
        coordinator = self._coordinator
        with self._lock:
            base = next((one.base.name for one in self._state.generations if one.version == delivery.version), None)
            if not (delivery.groups and base and coordinator.exchange().group_size > 1):
                return False
        link.send(AskRoot())
        seat = Seat(task=task.id, peer=task.peer, base=base, root=expect(link.inbox.get().message, Root).root)
        with self._lock:
            if not (group := self._grouping.place(task, coordinator.exchange(), coordinator.now)):
                return False
            if group not in self._supervisors:
                self._supervisors = {one: own for one, own in self._supervisors.items() if not own.is_over}
                self._supervisors[group] = Supervisor(self._tools, group)
                start_thread(self._supervisors[group].run, coordinator.failures.append)
            supervisor, via = self._supervisors[group], Via(merger=self._supervisors[group].merger)
            supervisor.members[task.id] = Member(task, delivery, seat)
        try:
            link.send(via)
            self._wait(link, task, group, supervisor)
        finally:
            with self._lock:
                group.reports.setdefault(task.id, False)
        link.end_with(Done() if task.id in supervisor.merged else Refusal(reason="its group has failed"))
        return True

    def _wait(self, link: Link, task: Task, group: Group, supervisor: Supervisor) -> None:
        """Until the group has ended, or goes on without this member."""
        while not supervisor.is_done_with(task.id):
            if envelope := link.inbox.poll(TICK_S):
                taken = expect(envelope.message, Uploaded).taken
                with self._lock:
                    group.reports.setdefault(task.id, taken)
                if not taken:
                    return
