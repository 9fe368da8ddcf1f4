import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck import UsageError
from potluck.net.membership.preflight import reach_warning
from potluck.net.transport import invite as invites
from potluck.net.transport.address import Address
from potluck.net.transport.identity import Identity
from potluck.net.transport.invite import Invite, read_invite

INVITE = Invite("ab" * 32, "cd" * 16, (Address("pool.example.org", 7685), Address("::1", 9)))
TEXT = str(INVITE)
addresses = st.builds(
    Address, st.ip_addresses().map(str) | st.from_regex(r"[a-z][a-z0-9.-]{0,40}", fullmatch=True), st.integers(0, 65535)
)


@given(st.binary(min_size=48, max_size=48), st.lists(addresses, min_size=1, max_size=6), st.booleans())
def test_an_invite_comes_back_whole(keys, places, volunteers):
    invite = Invite(keys[:32].hex(), keys[32:].hex(), tuple(places), volunteers)
    assert read_invite(str(invite)) == invite


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [f"{TEXT}\r\n", f"“{TEXT.upper()}”", f"Use potluck-net!\n> {TEXT[:70]}\n> {TEXT[70:]}\n> see you"],
    ids=["crlf", "quoted", "mailed"],
)
def test_however_it_was_saved_or_pasted(tmp_path, text, encoding):
    (tmp_path / "invite").write_bytes(text.encode(encoding))
    assert {read_invite(given) for given in (str(tmp_path / "invite"), str(tmp_path), text)} == {INVITE}


@given(st.integers(8, len(TEXT) - 2), st.sampled_from(["cut", "dropped", "changed"]))
def test_a_damaged_invite_is_named_so(place, how):
    other = "a" if TEXT[place] != "a" else "b"
    text = TEXT[:place] + {"cut": "", "dropped": TEXT[place + 1 :], "changed": other + TEXT[place + 1 :]}[how]
    with pytest.raises(UsageError, match="cut off or mistyped"):
        read_invite(text)


def test_other_things_are_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(invites, "VERSION", 2)
    newer = str(INVITE)
    monkeypatch.undo()
    for given_, message in [
        (newer, "format version 2"),
        ("", "neither"),
        ("a/invite", "neither"),
        (tmp_path, "cannot"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_invite(str(given_))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1.2.3.4:5", ("1.2.3.4", 5)), (":0", ("0.0.0.0", 0)), ("80", ("0.0.0.0", 80)), ("[::1]", ("::1", 7))],
)
def test_addresses(text, expected):
    assert Address.parse(text, port=7) == Address(*expected)


@pytest.mark.parametrize("text", ["", "a:70000", "a b:1", "http://a:1", "::1", "a:-1"])
def test_bad_addresses(text):
    with pytest.raises(UsageError, match="--listen must be HOST:PORT"):
        Address.parse(text, "--listen", 7)


def test_only_private_addresses_bring_the_ways_out():
    warning = reach_warning([Address("192.168.1.4", 1), Address("100.64.0.3", 1)], 7685)
    assert all(words in warning for words in ("this network alone", "port 7685", "Tailscale", "needs no weights"))
    assert reach_warning([Address("192.168.1.4", 1), Address("pool.example.org", 1)], 7685) is None


def test_an_identity_lasts_and_is_private(tmp_path):
    assert Identity.kept_in(tmp_path) == Identity.kept_in(tmp_path) != Identity()
    path = tmp_path / "identity.json"
    assert path.stat().st_mode & 0o077 == 0
    for text, message in [('{"version": 2}', "version 2"), ('{"version": 1, "key": "ab"}', "damaged"), ("", "damaged")]:
        path.write_text(text)
        with pytest.raises(UsageError, match=message):
            Identity.kept_in(tmp_path)
        assert path.read_text() == text
