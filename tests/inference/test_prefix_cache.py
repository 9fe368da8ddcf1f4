import time

from families import random_tokens, stock_greedy
from pipelines import open_pipeline
from potluck.inference.decoding import Decoder
from potluck.inference.prefix_cache import PrefixCache
from potluck.inference.request import Request
from potluck.inference.request_state import RequestState
from potluck.inference.sampler import Sampler
from potluck.inference.scheduler import Scheduler
from potluck.options import Sampling
from potluck.progress import silent

TEXT, OTHER = random_tokens(150, seed=1), random_tokens(10, seed=2)


def request(tokens, count):
    return Request(tokens, Sampling(), count, (), frozenset())


def complete(scheduler, tokens):
    *_, (_, last) = scheduler.run([(0, request(tokens, 2))], silent)
    return last.completion


def test_only_the_newest_sequences_are_kept(tiny):
    prompts = [[token] * 12 for token in (1, 2, 3)]
    with open_pipeline(tiny("llama")) as pipeline:
        prefixes = PrefixCache(pipeline, kept=2)
        for prompt in prompts:
            cached = prefixes.take(prompt)
            Decoder(pipeline).advance([RequestState(cached, list(prompt), Sampler(Sampling()), 256)])
            prefixes.put(cached)
        assert [len(prefixes.take(prompt)) for prompt in prompts] == [0, 12, 12]


def test_a_request_shares_the_prefix_of_one_that_is_running(tiny, stock):
    with open_pipeline(tiny("llama")) as pipeline:
        prefixes, decoder = PrefixCache(pipeline, kept=1), Decoder(pipeline)
        running = Scheduler(decoder, prefixes, str, 0.0).run([(0, request(TEXT, 3))], silent)
        next(running)
        second = complete(Scheduler(decoder, prefixes, str, 0.0), TEXT[:100] + OTHER)
        *_, (_, first) = running
    assert second.cached_tokens == 100
    assert second.token_ids == stock_greedy(stock("llama"), TEXT[:100] + OTHER, 2)
    assert first.completion.token_ids == stock_greedy(stock("llama"), TEXT, 3)


def test_without_a_disk_a_recurrent_state_is_kept_from_before_a_prompts_end(tiny, stock):
    with open_pipeline(tiny("qwen3_5")) as pipeline:
        scheduler = Scheduler(Decoder(pipeline), PrefixCache(pipeline, kept=4), str, 0.0)
        complete(scheduler, TEXT)
        second = complete(scheduler, TEXT[:100] + OTHER)
    assert second.cached_tokens == len(TEXT) - 64
    assert second.token_ids == stock_greedy(stock("qwen3_5"), TEXT[:100] + OTHER, 2)


def test_prompts_do_not_wait_for_a_recurrent_state_that_will_not_be_kept(tiny):
    with open_pipeline(tiny("qwen3_5")) as pipeline:
        scheduler = Scheduler(Decoder(pipeline), PrefixCache(pipeline, kept=1), str, 0.0)
        list(scheduler.run(enumerate(request([*TEXT[:66], token], 1) for token in range(3)), silent))
        assert pipeline.passes == 1


def test_the_time_to_the_first_token_includes_finding_the_prefix(tiny, monkeypatch):
    clock, marks, delays = time.perf_counter, PrefixCache._marks, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(delays))
    monkeypatch.setattr(PrefixCache, "_marks", lambda *given: delays.append(1000) or marks(*given))
    with open_pipeline(tiny("llama")) as pipeline:
        assert complete(Scheduler(Decoder(pipeline), PrefixCache(pipeline, 1), str, 0.0), OTHER).first_token_s > 1000
