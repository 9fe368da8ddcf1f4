import sys
import threading
import time

import pytest

from potluck.pool.member import worker as workers
from processes import until


@pytest.mark.skipif(sys.platform != "linux", reason="needs a thread's own clock")
def test_a_blocked_job_is_hung_and_a_long_or_absent_one_is_not(monkeypatch):
    monkeypatch.setattr(workers, "HUNG_S", 0.3)
    worker, release, seen = workers.Worker(), threading.Event(), []

    def watch(seconds):
        end = time.monotonic() + seconds
        return until(lambda: (worker.is_hung() and "hung") or (time.monotonic() > end and "well"))

    def spin():
        while not release.is_set():
            pass

    def drive():
        seen.append(watch(0.5))
        for job, seconds in ((spin, 0.6), (release.wait, 30)):
            release.clear()
            (caller := threading.Thread(target=worker.call, args=[job])).start()
            seen.append(watch(seconds))
            release.set()
            caller.join()
        worker.fail(EOFError())

    threading.Thread(target=drive).start()
    with pytest.raises(EOFError):
        worker.run()
    assert seen == ["well", "well", "hung"]
