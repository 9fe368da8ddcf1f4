from pipelines import open_pipeline
from potluck.inference.decoding import Decoder
from potluck.inference.prefix_cache import PrefixCache
from potluck.inference.request_state import RequestState
from potluck.inference.sampler import Sampler
from potluck.options import Sampling


def test_only_the_newest_sequences_are_kept(tiny):
    prompts = [[token] * 12 for token in (1, 2, 3)]
    with open_pipeline(tiny("llama")) as pipeline:
        prefixes = PrefixCache(pipeline, kept=2)
        for prompt in prompts:
            cached = prefixes.take(prompt)
            Decoder(pipeline).advance([RequestState(cached, list(prompt), Sampler(Sampling()), 256)])
            prefixes.put(cached)
        assert [len(prefixes.take(prompt)) for prompt in prompts] == [0, 12, 12]
