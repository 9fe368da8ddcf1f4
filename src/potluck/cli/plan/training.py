"""The ways to train a model, and how long each would take."""

import copy
import math
from dataclasses import replace
from pathlib import Path

from potluck.cli.plan.pools import pool_notes
from potluck.cli.plan.question import Answer, Choice
from potluck.cli.plan.subject import Subject
from potluck.cli.plan.testbed import ANY_DISK_BYTES, Testbed
from potluck.data import tokenfile
from potluck.errors import UsageError
from potluck.formats import QUANT_FORMATS
from potluck.memory.spill import spill_folder
from potluck.planner import budget, train_memory
from potluck.planner.cost import Cost, Hardware, hop_cost, slowest
from potluck.planner.pool import even_split
from potluck.planner.step_cost import DAY_S
from potluck.planner.train_memory import Job, StepSize
from potluck.planner.train_plan import TrainPlan, plan_training
from potluck.training.backprop.layout import layout_for
from potluck.training.model_defaults import model_defaults
from potluck.training.options import Options, resolve_hyperparams
from potluck.training.setup import compile_for, job_for
from potluck.training.staging import free_bytes
from potluck.training.targets import attach_adapter, check_trainable
from potluck.units import format_roughly, format_size
from potluck.updates.update_file import coded_bytes
from potluck.volunteer import pacing
from potluck.volunteer.replica import DOWN_BITS, UP_BITS

_CONTEXT = 512
_ACCEPTED_SHARE = 0.89  # of the volunteers' time, in the simulation in which they come and go


class TrainingAdvisor:
    def __init__(self, subject: Subject, testbed: Testbed, context: int | None, options: Options) -> None:
        self._subject, self._testbed, self._options = subject, testbed, options
        self._context = subject.check_context(context, _CONTEXT)
        self._tokens = options.tokens or 0
        self._notes = [*subject.notes, *testbed.notes()]
        self._lora = replace(options, method="lora", layers=None)
        if subject.has_tokenizer:  # a run's peak includes it
            subject.files.prompter.encode("A few words.", None, True, ())
            del subject.files.prompter
        self._adapted = copy.copy(subject.files)
        self._adapted.meta = subject.files.new_meta_model()
        check_trainable(self._adapted.meta)
        defaults = model_defaults(self._adapted.meta, self._lora, lambda _: None)
        attach_adapter(self._adapted.meta, replace(self._lora, **defaults))
        testbed.train_in(options.precision)
        testbed.progress("Compiling kernels", 0, 0)
        compile_for(subject.files, options)
        testbed.measure_process(subject)

    def answer(self) -> Answer:
        subject, testbed, options, said = self._subject, self._testbed, self._options, self._testbed.described
        every = [replace(self._lora, quant=quant) for quant in (None, *QUANT_FORMATS)]
        every.append(replace(options, method="full", rank=None, dora=False, quant=None))
        choices = [self._alone(one) for one in every]
        asked = self._alone(options)
        if self._planned(options)[0].spills:
            choices.insert(choices.index(asked) + 1, self._alone(replace(options, recompute=True)))
        if said.machines or said.volunteers:
            asked = self._pooled(asked, said.machines) if said.machines else self._diloco(asked, said.volunteers or 1)
            choices.append(asked)
        words = testbed.describe(self._job(options).info)
        notes = [*self._notes, *testbed.disk_notes(asked)]
        return Answer(*subject.facts, words, self._context, asked, asked, choices, notes, self._tokens)

    def _job(self, options: Options) -> Job:
        files = self._subject.files if options.full else self._adapted
        example_tokens = options.sequences * self._context
        examples = max(2, self._tokens // example_tokens)
        width = files.meta.config.hidden_size
        hyperparams = resolve_hyperparams(replace(options, holdout=0), examples, examples * example_tokens, width)
        size = StepSize(self._context, hyperparams.batch_size * example_tokens)
        return job_for(files, layout_for(files.meta, options, Path()), options, size)

    def _planned(self, options: Options) -> tuple[TrainPlan, Hardware, int, bool]:
        """A plan, its hardware, the smallest budget, and whether that fits."""
        job, testbed = self._job(options), self._testbed
        hardware, least_bytes, fits = testbed.fit(job.info, testbed.footprint, train_memory.least_bytes(job))
        disk_bytes = free_bytes(spill_folder()) if testbed.is_here else ANY_DISK_BYTES
        return plan_training(job, hardware, options.recompute, disk_bytes), hardware.for_training(), least_bytes, fits

    def _alone(self, options: Options) -> Choice:
        plan, hardware, least_bytes, fits = self._planned(options)
        job, step, download_bytes = plan.job, plan.step, self._subject.survey.download_bytes
        seconds = _with_reference(options) * step.cost.seconds * self._tokens / job.step_tokens
        on_cards = min(step.resident_bytes, sum(hardware.rooms[1:]))
        paged_bytes = job.frozen_bytes + job.state_bytes - step.resident_bytes
        places = {"vram": on_cards, "ram": step.resident_bytes - on_cards, "disk": paged_bytes}
        places = {name: size for name, size in places.items() if size}
        once_bytes = download_bytes + tokenfile.size_bytes(1, self._tokens) + 2 * job.state_bytes
        words, named = ["full" if options.full else "LoRA"], {"--method": str(options.method)}
        if options.layers:
            words.append(f"layers {options.layers}")
            named["--layers"] = options.layers
        if options.dora:
            words, named["--dora"] = ["DoRA"], ""
        if options.quant:
            words.append(options.quant)
            named["--quant"] = options.quant
            once_bytes += job.frozen_bytes
        if options.recompute:
            words.append("recomputing")
            named["--recompute"] = ""
        speed = self._tokens / seconds, step.cost.limited_by
        disk = once_bytes + step.writes.spill_bytes, once_bytes + int(step.writes.daily_bytes * seconds / DAY_S)
        name = ", ".join(words)
        return Choice(name, named, fits, least_bytes, *speed, places, download_bytes, *disk, seconds=seconds)

    def _on_a_member(self, job: Job) -> TrainPlan:
        working_bytes = train_memory.least_bytes(job)
        member = self._testbed.member(job.info, working_bytes)
        room_bytes = budget.least_room_bytes(job.info, 0, working_bytes)
        if member.cpu.room_bytes < room_bytes:
            needed = format_size(self._testbed.member_footprint.quoted_bytes(room_bytes))
            advice = "Raise --member-ram, or lower --context"
            raise UsageError(f"each of those machines needs at least {needed} of RAM. {advice}.")
        return plan_training(job, member, self._options.recompute, ANY_DISK_BYTES)

    def _pooled(self, alone: Choice, machines: int) -> Choice:
        """Pipeline parallelism: a step takes as long as its slowest stage, and the filling of the pipeline."""
        testbed, job = self._testbed, self._job(self._options)
        layers = len(self._subject.files.layers)
        client = self._on_a_member(_part(job, range(0), True)).step.cost
        sending = hop_cost(job.info.width, 2 * job.step_tokens, 2 * testbed.round_trip_s, testbed.link_rate)
        steps: dict[int, Cost] = {}
        for count in {math.ceil(layers / most) for most in range(math.ceil(layers / machines), layers + 1)}:
            member = self._on_a_member(_part(job, max(even_split(job.info.cuts, count), key=len), False))
            batches = math.ceil(min(job.step_tokens, member.chunking.sweep_tokens) / member.chunking.micro_tokens)
            filling = (member.step.cost + sending) * ((count - 1) / batches)
            steps[count] = slowest(member.step.cost, sending, client) + filling
        count = min(steps, key=lambda count: steps[count].seconds)
        self._notes += pool_notes(count, testbed)
        token = steps[count] * (_with_reference(self._options) / job.step_tokens)
        return self._together(alone, f"a pool of {count}", {"--pool": "INVITE"}, count, token)

    def _diloco(self, alone: Choice, count: int) -> Choice:
        testbed, job = self._testbed, self._job(self._options)
        step = self._on_a_member(job).step.cost
        moving = {"": sum(job.gradient_bytes) // 4}
        traffic = pacing.Traffic(coded_bytes(moving, UP_BITS), coded_bytes(moving, DOWN_BITS), testbed.link_rate)
        traffic = traffic.in_fragments(pacing.fragments_for(traffic.up_bytes))
        exchange_s, run_steps = traffic.exchange_s(count, 0), self._tokens // job.step_tokens // count
        steps = pacing.round_steps(exchange_s, step.seconds, run_steps, traffic.fragments)
        whole = slowest(step * steps, Cost({"network": exchange_s})) * (1 / _ACCEPTED_SHARE)
        self._notes.append(
            f"Memory and disk are each volunteer's. In a round of {steps:,} steps, one on 100/20 Mbit/s "
            f"sends {format_roughly(traffic.up_bytes)} and gets {format_roughly(traffic.down_bytes)}. "
            f"The host, at {testbed.link_rate * 8 / 1e6:,.0f} Mbit/s, moves "
            f"{format_roughly(count * (traffic.up_bytes + traffic.down_bytes) * DAY_S / whole.seconds)} a day."
        )
        token = whole * (1 / (count * steps * job.step_tokens))
        return self._together(alone, f"{count:,} volunteers", {"--volunteers": ""}, count, token)

    def _together(self, alone: Choice, words: str, options: dict[str, str], machines: int, token: Cost) -> Choice:
        """A choice of several machines, with the memory and disk of one `alone`, which none exceeds by much."""
        seconds = token.seconds * self._tokens
        places = {"pool": sum(alone.places.values())} if "--pool" in options else alone.places
        written_bytes = max(alone.disk_bytes, alone.written_bytes // machines)
        named = replace(alone, name=f"{alone.name}, {words}", options=alone.options | options, machines=machines)
        timed = replace(named, tokens_per_s=1 / token.seconds, limited_by=token.limited_by, seconds=seconds)
        return replace(timed, places=places, written_bytes=written_bytes)


def _with_reference(options: Options) -> float:
    """The factor on an epoch's time for DPO's reference: one more forward pass, beside the step's two or three."""
    if not options.dpo:
        return 1.0
    return 4 / 3 if options.full else 3 / 2


def _part(job: Job, layers: range, head: bool) -> Job:
    sizes = [size if index in layers else 0 for index, size in enumerate(job.gradient_bytes[:-1])]
    sizes.append(job.gradient_bytes[-1] if head else 0)
    state_bytes = job.state_bytes * sum(sizes) // sum(job.gradient_bytes)
    return replace(job, info=job.info.only(layers, head), gradient_bytes=sizes, state_bytes=state_bytes)
