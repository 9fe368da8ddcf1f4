from potluck.memory.process import cgroup_limits
from potluck.memory.tier import Tier


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def test_cgroup_v2_limit_of_an_ancestor_less_what_is_not_page_cache(tmp_path):
    write(tmp_path, {"member": "0::/box/job\n"})
    write(tmp_path / "box/job", {"memory.max": "max\n", "memory.current": "10\n", "memory.stat": "anon 10\n"})
    write(tmp_path / "box", {"memory.max": "1000\n", "memory.current": "700\n", "memory.stat": "inactive_file 400\n"})
    assert cgroup_limits(tmp_path / "member", tmp_path) == [(1000, 300)]


def test_cgroup_v1_in_a_container_that_sees_its_group_as_the_root(tmp_path):
    write(tmp_path, {"member": "5:cpu:/\n4:memory:/docker/abc\n"})
    files = {
        "memory.limit_in_bytes": "1000\n",
        "memory.usage_in_bytes": "300\n",
        "memory.stat": "total_active_file 50\n",
    }
    write(tmp_path / "memory", files)
    assert cgroup_limits(tmp_path / "member", tmp_path) == [(1000, 250)]


def test_a_reservation_that_is_in_use_counts_once():
    used = [100]
    tier = Tier(1000, lambda: used[0])
    tier.reserve("fixed", 300, taken_bytes=200)
    used[0] += 200 + 50
    tier.observe()
    assert tier.room_for("another") == 1000 - 100 - 50 - 300


def test_a_tier_gives_way_to_memory_that_others_take():
    used = [100]
    tier = Tier(1000, lambda: used[0])
    for used[0], flexible in (100, 900), (400, 600), (50, 900):
        tier.observe()
        assert tier.flexible_bytes == flexible
