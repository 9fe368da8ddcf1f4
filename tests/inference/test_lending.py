"""The server tokenizes a long prompt on another thread, which moves weights and KV blocks out of RAM to make room."""

import threading

import pytest

import potluck
from potluck.inference.backlog import Backlog
from potluck.model.cpu.script import Script

GREEDY = {"temperature": 0, "ignore_eos": True, "raw": True}


class Borrower:
    """Tries to borrow on a thread of its own, and notes whether it got in before the caller went on."""

    def __init__(self, pipeline):
        self._pipeline, self.got_in = pipeline, []
        self._thread = threading.Thread(target=self._borrow)

    def _borrow(self):
        with self._pipeline.lend(0):
            pass

    def attempt(self):
        if not self.got_in:
            self._thread.start()
            self._thread.join(0.3)
            self.got_in.append(not self._thread.is_alive())

    def had_to_wait(self):
        self._thread.join()
        return self.got_in == [False]


def test_nothing_is_lent_during_a_draft_models_pass(tiny, monkeypatch):
    with potluck.load(tiny("llama"), device="cpu", draft=str(tiny("llama"))) as model:
        borrower = Borrower(model._loaded.pipeline)
        weights = model._loaded.drafter._cached.pipeline.stages[0].weights

        def run(script, *arguments, run=Script.run, **named):
            if script._weights is weights:
                borrower.attempt()
            run(script, *arguments, **named)

        monkeypatch.setattr(Script, "run", run)
        model.generate("Hi", max_tokens=12, **GREEDY)
        assert borrower.had_to_wait()


def test_nothing_is_lent_while_the_backlog_reads_weights(tiny):
    with potluck.load(tiny("llama"), device="cpu", draft="none") as model:
        borrower = Borrower(model._loaded.pipeline)
        model._loaded.new_scheduler()._decoder.backlog = Backlog([lambda must_stop: borrower.attempt() or True])
        model.generate("Hi", max_tokens=2, **GREEDY)
        assert borrower.had_to_wait()


def test_a_closed_model_reads_no_more_of_its_backlog(tiny):
    turns = []
    with potluck.load(tiny("llama"), device="cpu", draft="none") as model:
        decoder = model._loaded.new_scheduler()._decoder
        model.generate("Hi", max_tokens=2, **GREEDY)
    decoder.backlog = Backlog([turns.append])
    with pytest.raises(potluck.UsageError, match="closed"):
        decoder.advance([])
    assert not turns
