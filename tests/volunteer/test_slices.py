"""A slice volunteer's model and its lean base, in one process."""

import itertools

import pytest
import torch

from families import load_stock, random_tokens
from pipelines import LazyCard
from potluck.checkpoint.locate import Checkpoint
from potluck.data.examples import Example
from potluck.model.files import ModelFiles
from potluck.options import Resources
from potluck.planner import machine
from potluck.progress import silent
from potluck.training.backprop.layout import layout_for
from potluck.training.options import Options
from potluck.updates.flat_params import FlatParams, Span
from potluck.updates.update_file import Header, UpdateFile, write_update
from potluck.volunteer.dealing import slices_for
from potluck.volunteer.messages import Blob, Brief, Generation
from potluck.volunteer.replica import advance, shapes_of
from potluck.volunteer.slices import Slice
from potluck.volunteer.store import Store
from potluck.volunteer.weights import write_flat
from potluck.volunteer.worker.lean_base import DamagedError, LeanBase
from potluck.volunteer.worker.session import Sessions

TOKENS = random_tokens(20, 0)


class Volunteer:
    def __init__(self, model, folder, device="cpu", **options):
        def open_files():
            files = ModelFiles(Checkpoint(str(model)))
            files.fetch()
            return files

        options, files = Options(method="full", **options), open_files()
        digest = layout_for(files.meta, options, folder).digest
        sizes = {"longest": 32, "batch_size": 1, "step_tokens": 32, "steps": 9, "warmup_steps": 0, "units": (1,)}
        costs = dict.fromkeys(("download_bytes", "disk_bytes", "daily_up_bytes", "daily_down_bytes"), 0)
        brief = Brief(options=options, lr=1e-3, untied=(), layout=digest, **sizes, **costs)
        self.sessions = Sessions(machine.Machine(Resources(device=device)), files, open_files, brief, folder, silent)
        self.folder, self.store, self.units = folder, Store(folder / "store"), self.sessions.units
        self.lean = LeanBase(self.sessions.lean_layout)

    def take_snapshot(self, values):
        write_flat(self.folder / "next", self.sessions.layout, lambda name: iter([values[name].detach()]))
        base = self.store.add(self.folder / "next")
        (self.folder / "next").unlink()
        self.lean.reach(Generation(version=0, base=base, merged=None), self.store)

    def take_update(self, number, read, sizes=None):
        write_update(self.folder / "merged", Header("", {"a": 1}), shapes_of(sizes or self.units.moving), 4, read)
        base, merged = Blob(name=f"{number:032x}", size_bytes=1), self.store.add(self.folder / "merged")
        self.lean.reach(Generation(version=number, base=base, merged=merged), self.store)

    def base(self):
        with self.lean.reading({name: range(size) for name, size in self.units.moving.items()}) as read:
            return torch.cat([read(Span(name, 0, size)) for name, size in self.units.moving.items()])


def check_gradients(volunteer, stock, slices):
    """Each slice, on one base and then on another, against stock transformers."""
    moving, generator = volunteer.units.moving, torch.Generator().manual_seed(0)
    weights = {name: stock.get_parameter(name) for name in moving}
    for slice in slices:
        volunteer.take_snapshot(weights)
        with volunteer.sessions.open(slice) as session:
            for _ in range(2):
                for weight in weights.values():
                    weight.data = (weight + 0.03 * torch.randn(weight.shape, generator=generator)).bfloat16().float()
                volunteer.take_snapshot(weights)
                session.rebase(None, volunteer.lean)
                loss, _ = session.weights.learner.learn([Example.of(TOKENS)], 0)
                stock.zero_grad()
                expected = stock(torch.tensor([TOKENS]), labels=torch.tensor([TOKENS]), use_cache=False).loss
                expected.backward()
                assert loss == pytest.approx(expected.item(), rel=1e-4)
                seen = 0
                for name, start, gradient in session.weights.pipeline.parameters.grads():
                    whole = weights[name].grad if weights[name].grad is not None else torch.zeros_like(weights[name])
                    own = whole.flatten()[session.ranges[name].start + start :][: len(gradient)]
                    torch.testing.assert_close(gradient, own, rtol=1e-2, atol=1e-3 * float(whole.abs().max()) + 1e-8)
                    seen += len(gradient)
                assert seen == volunteer.units.values(slice)


def test_a_slice_has_the_whole_models_gradient_on_each_new_base(tiny, tmp_path):
    volunteer = Volunteer(tiny("llama"), tmp_path)
    check_gradients(volunteer, load_stock(tiny("llama")), [Slice(0, 1), Slice(2, 4)])
    assert [volunteer.units.describe(Slice(*one)) for one in ((0, 2), (2, 4))] == [
        "the embedding and the head, and layer 0",
        "layers 1 to 2",
    ]


def test_a_slice_may_have_some_of_a_layers_experts(tiny, tmp_path):
    volunteer, slice = Volunteer(tiny("mixtral"), tmp_path), Slice(4, 9)
    check_gradients(volunteer, load_stock(tiny("mixtral")), [slice])
    ranges, name = volunteer.units.ranges(slice), "model.layers.{}.mlp.experts.down_proj"
    half = volunteer.units.moving[name.format(0)] // 2
    assert [ranges[name.format(layer)] for layer in (0, 1)] == [range(half, 2 * half), range(half)]
    assert volunteer.units.describe(slice) == "part of layers 0 to 1"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((name, {}) for name in ("olmo2", "gpt_neox", "gemma2", "gpt_oss", "qwen3_moe", "qwen3_next", "gemma4")),
        ("mixtral", {"optimizer": "adamw8bit"}),
        ("qwen3", {"optimizer": "muon"}),
        ("llama", {"layers": "1:4"}),
    ],
)
def test_every_third_of_a_model(tiny, written, tmp_path, family, options):
    model = written(family)[0] if family == "gemma4" else tiny(family)
    volunteer = Volunteer(model, tmp_path, **options)
    slices = slices_for(volunteer.units.sizes, 1 / 3)
    assert len(slices) > 1
    check_gradients(volunteer, load_stock(model), slices)


@pytest.mark.sweep
def test_a_card_drops_its_frozen_weights_for_a_new_base(tiny, tmp_path, monkeypatch):
    card = LazyCard()
    monkeypatch.setattr(machine, "find_accelerators", lambda _: [card])
    check_gradients(Volunteer(tiny("mixtral"), tmp_path, "cuda"), load_stock(tiny("mixtral")), [Slice(4, 9)])
    assert card.copies


def test_a_slice_sends_its_own_steps_and_nothing_else(tiny, tmp_path):
    volunteer, slice = Volunteer(tiny("mixtral"), tmp_path), Slice(4, 9)
    volunteer.take_snapshot(load_stock(tiny("mixtral")).state_dict())
    with volunteer.sessions.open(slice) as session:
        session.rebase(None, volunteer.lean)
        before = {span: values.clone() for span, values in session.weights.show()}
        learner = session.weights.learner
        learner.apply(1, 1e-3, learner.learn([Example.of(TOKENS)], 0)[1])
        steps = torch.cat([values - before[span] for span, values in session.weights.show()])
        session.replica.has_progress = True
        volunteer.take_update(1, lambda span: torch.full((span.size,), 0.01))
        session.rebase(None, volunteer.lean)
        session.replica.send(tmp_path / "update", Header("", {"a": 1}))
        state_bytes = (tmp_path / "state.bin").stat().st_size
    with UpdateFile(tmp_path / "update") as update:
        assert list(update.tensors) == list(volunteer.units.ranges(slice))
        assert torch.cosine_similarity(torch.cat([update.read(span) for span in before]), steps, 0) > 0.9
    assert state_bytes == pytest.approx(12 * volunteer.units.values(slice), rel=0.05)


@pytest.fixture
def based(tiny, stock, tmp_path):
    volunteer = Volunteer(tiny("llama"), tmp_path)
    volunteer.take_snapshot(stock("llama").state_dict())
    return volunteer


def test_a_lean_base_follows_updates_that_bfloat16_would_lose(based, stock, tmp_path):
    moving, values, generator = based.units.moving, stock("llama").state_dict(), torch.Generator().manual_seed(0)
    write_flat(tmp_path / "0", based.sessions.layout, lambda name: iter([values[name]]))
    first = based.base()
    for number in range(1, 9):
        sizes = dict(itertools.islice(moving.items(), number % 2, None))  # an untrained tensor is left out
        based.take_update(number, lambda span: 1e-4 * torch.randn(span.size, generator=generator), sizes)
        advance(tmp_path / f"{number - 1}", tmp_path / "merged", tmp_path / f"{number}", moving)
    with FlatParams(tmp_path / "8", moving) as flat:
        exact = torch.cat([flat.read(Span(name, 0, size)) for name, size in moving.items()])
    assert (based.base() - exact).norm() < 0.02 * (exact - first).norm()
    assert LeanBase(based.sessions.lean_layout).name == f"{8:032x}"
    assert not any(path.stat().st_size >= 4 * len(exact) for path in based.store.folder.iterdir())


def test_a_lean_base_that_is_damaged_or_half_changed_is_not_used(based, monkeypatch):
    layout, name = based.sessions.lean_layout, based.lean.name
    assert LeanBase(layout).name == name
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(UpdateFile, "read", lambda *_: 1 / 0)
        based.take_update(1, lambda span: torch.ones(span.size))
    assert LeanBase(layout).name == ""
    based.take_snapshot({name: torch.ones(size) for name, size in based.units.moving.items()})
    with layout.path.open("r+b") as file:
        file.write(b"rot")
    with pytest.raises(DamagedError):
        based.take_update(1, lambda span: torch.ones(span.size))
    assert (based.lean.name, LeanBase(layout).name) == ("", "")
