"""The tests that cannot run on this system. They are listed here, because released tests are never edited."""

import sys

HAS_NET = sys.platform != "win32"  # hivemind has no build for it

# Files and folders that are not even imported.
LEFT_OUT = []
if not HAS_NET:
    LEFT_OUT += ["net", "pool", "volunteer", "server/test_page.py", "released/test_pool.py"]
    LEFT_OUT += ["released/test_volunteers.py"]

# Why each test whose name starts so is skipped.
SKIPPED = {}
if sys.platform != "linux":
    SKIPPED["install/test_systems.py"] = SKIPPED["install/test_doctor.py::test_on_windows"] = "imitates on Linux"
if sys.platform == "win32":
    for name in "cli/test_commands.py::test_ctrl_c", "released/test_commands.py::test_training_has_a_page_and_ctrl_c":
        SKIPPED[name] = "Windows cannot send Ctrl-C to one process"
    SKIPPED["cli/test_commands.py::test_the_smallest_budget_works"] = "takes the peak from getrusage"
    SKIPPED["data/test_promptfile.py::test_prompts_come_from_a_pipe"] = "needs mkfifo"
    SKIPPED["install/test_wheel.py"] = "builds a POSIX environment out of links"


def reason_to_skip(node_id):
    return next((reason for start, reason in SKIPPED.items() if node_id.startswith(f"tests/{start}")), None)
