import pytest

from potluck.cache import remember


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POTLUCK_CACHE", str(tmp_path))


def test_a_value_is_computed_once_for_each_key():
    assert [remember("kind", key, lambda value=value: value) for value, key in enumerate("aba")] == [0, 1, 0]


@pytest.mark.parametrize(("old", "new"), [("1.5", "2.5"), ('"version": 1', '"version": 2'), ("}", "")])
def test_a_damaged_or_foreign_record_is_made_again(tmp_path, old, new):
    remember("kind", "key", lambda: 1.5)
    (record,) = (tmp_path / "kind").iterdir()
    record.write_text(record.read_text().replace(old, new))
    assert remember("kind", "key", lambda: 7) == 7


def test_an_unwritable_cache_is_no_error(tmp_path):
    (tmp_path / "kind").touch()
    assert remember("kind", "key", lambda: 7) == 7
