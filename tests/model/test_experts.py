import torch

from families import write_checkpoint
from pipelines import open_pipeline
from potluck.model.expert_guesses import Guesser
from potluck.model.forward_batch import ForwardBatch
from potluck.units import GIB, KIB


def test_logits_have_the_same_bits_whichever_experts_are_resident(tmp_path):
    settings = {"num_experts": 16, "num_experts_per_tok": 6, "moe_intermediate_size": 256}
    write_checkpoint(tmp_path, "qwen3_moe", settings, torch.bfloat16)
    text, logits, read = list(range(3, 19)), [], []
    for ram_bytes in GIB, 4500 * KIB, 2500 * KIB:
        with open_pipeline(tmp_path, ram_bytes=ram_bytes, tile_bytes=64 * KIB) as pipeline:
            batch, spans = ForwardBatch.text(0, 0, len(text)), [slice(6), *(slice(at, at + 1) for at in range(6, 16))]
            logits.append(torch.cat([pipeline.forward(text[span], batch[span], [0]) for span in spans]))
            read.append(pipeline.reader.bytes_read)
    assert read[0] < read[1] < read[2]
    assert torch.equal(logits[0], logits[1]) and torch.equal(logits[0], logits[2])


def test_a_rank_is_prefetched_only_while_its_guesses_are_mostly_right():
    router = torch.nn.Linear(3, 3, bias=False).requires_grad_(False)
    router.weight.copy_(torch.eye(3))
    guesser, hidden = Guesser(router), torch.tensor([[1.0, 3.0, 2.0]]).numpy()
    for chosen, expected in ({0, 1}, [1, 0]), ({1, 2}, [1, 2]):
        for _ in range(40):
            guesser.guess(hidden)
            guesser.check(chosen)
        assert guesser.guess(hidden) == expected
    assert guesser.guess(torch.ones(1, 2).numpy()) == []
