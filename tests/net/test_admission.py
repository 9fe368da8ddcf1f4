from types import SimpleNamespace

from potluck.net.membership.admission import Admission
from potluck.net.membership.messages import Hello
from potluck.net.membership.roster import HostFolder, Roster


class FakeStream(SimpleNamespace):
    __hash__ = object.__hash__

    def end_with(self, message):
        self.refusal = message


class BareHost(Admission):
    _arrive = _take = _view = _depart = _remove = None


def test_a_full_host_refuses_a_newcomer_but_not_a_member_that_reconnects(tmp_path):
    first, again, newcomer = (FakeStream(peer=peer, refusal=None) for peer in "aab")

    def join(stream, hello):
        if stream is first:  # the others arrive while it is connected
            admission.handle(again, hello)
            admission.handle(newcomer, hello)

    folder = HostFolder(tmp_path)
    with folder.claimed():
        admission = BareHost(folder, None, 1, print)
        admission.handlers["join"] = join
        admission.handle(first, Hello(purpose="join", secret=folder.read().secret))
    assert (first.refusal, again.refusal) == (None, None)
    assert newcomer.refusal.reason == "the host is full, with 1 members."


def test_names_are_unique_and_a_member_keeps_its_own():
    roster = Roster()
    assert [roster.enrol(peer, "pc") for peer in "abab"] == ["pc", "pc-2", "pc", "pc-2"]
