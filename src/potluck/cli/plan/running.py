"""The ways to run a model, and what each would give."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from potluck.cli.plan import downloads
from potluck.cli.plan.answer import Answer, Choice
from potluck.cli.plan.pools import Members, ask_pool, imagine_pool, pool_notes
from potluck.cli.plan.question import Question
from potluck.cli.plan.subject import Subject, open_subject
from potluck.cli.plan.testbed import Testbed
from potluck.errors import UsageError
from potluck.formats import QUANT_FORMATS
from potluck.inference.speculative import candidates
from potluck.planner import budget
from potluck.planner.cost import Cost, Hardware
from potluck.planner.forecast import OWN_COPY_AGREES, SMALL_MODEL_AGREES, USUAL_CONTEXT, Draft, forecast
from potluck.planner.model_info import ModelInfo
from potluck.progress import Progress

_WORTH_SHOWING = 1.15  # times the speed without it


@dataclass(frozen=True)
class _Drafter:
    """Where drafts would come from."""

    option: str  # for --draft
    info: ModelInfo
    quant: str
    agrees: float
    download_bytes: int = 0
    is_automatic: bool = True


def advise_running(question: Question, quant: str | None, draft: str, progress: Progress) -> Answer:
    if question.described.volunteers:
        raise UsageError("volunteers train, and do not run a model. Add --method, or describe a pool with --machines.")
    testbed = Testbed(question, progress)
    with open_subject(question, progress) as subject:
        real = None
        if question.pool is not None:
            real, hosted = ask_pool(question.pool, subject.name, len(subject.files.layers))
            if quant and quant != hosted:
                raise UsageError(f"this pool's weights are {hosted or 'not quantised'}. Leave out --quant.")
            quant = hosted
        return _Running(question, subject, testbed, quant, draft, progress).answer(real)


class _Running:
    def __init__(
        self,
        question: Question,
        subject: Subject,
        testbed: Testbed,
        quant: str | None,
        draft: str,
        progress: Progress,
    ) -> None:
        self._subject, self._testbed, self._quant, self._draft = subject, testbed, quant, draft
        self._files, self._context = subject.files, subject.check_context(question.context, USUAL_CONTEXT)
        self._named: _Drafter | None = None
        if subject.has_tokenizer:
            subject.files.prompter  # noqa: B018  (a run holds it)
        if draft not in ("auto", "none"):
            if not subject.has_tokenizer:
                raise UsageError(f"{subject.name} has no tokenizer for a draft to match. Leave out --draft.")
            small = candidates.open_draft(draft, subject.files, question.trust_remote_code, progress)
            download_bytes = small.survey().download_bytes
            self._named = _Drafter(
                draft, small.info(candidates.DRAFT_QUANT), candidates.DRAFT_QUANT, SMALL_MODEL_AGREES, download_bytes
            )
        progress("Compiling kernels", 0, 0)
        subject.files.compile(quant)
        testbed.weigh(subject, keeps_tokenizer=True)

    def answer(self, real: Members | None) -> Answer:
        subject, testbed, files, quant = self._subject, self._testbed, self._files, self._quant
        smaller = [own for own in QUANT_FORMATS if files.info(own) != files.info(None)]
        info, choices = files.info(quant), [one for own in (None, *smaller) for one in self._ways(own, None)]
        choices += self._placings(quant)
        members = real or imagine_pool(info, files.format_of(quant), testbed)
        choices += self._ways(quant, members) if members else ()
        if (
            testbed.described.machines
            and not quant
            and (fewer := imagine_pool(files.info("int4"), files.format_of("int4"), testbed))
        ):
            choices += self._ways("int4", fewer)

        pooled = members if real or testbed.described.machines else None
        drafter = self._drafter(quant, pooled)
        asked = self._choice(quant, drafter if drafter and drafter.is_automatic else None, pooled)
        advised = (
            asked
            if self._draft != "auto"
            else max([asked, *self._ways(quant, pooled)], key=lambda one: one.tokens_per_s)
        )
        choices += [asked] * (asked not in choices)
        notes = [*subject.notes, *testbed.notes(), *testbed.disk_notes(asked)]
        notes += [members.note(info), *pool_notes(len(members.split), testbed)] if members else ()
        if any(one.options["--draft"] != "none" for one in choices):
            notes.append(
                "Drafts never change the answer. Their gain is an average: code gains twice as much, prose less."
            )
        if self._named and asked.tokens_per_s < _WORTH_SHOWING * self._choice(quant, None, pooled).tokens_per_s:
            notes.append(f"As a draft, {self._draft} would gain little or nothing. Try a smaller one, or none.")
        notes += downloads.gguf_advice(files, subject.survey.download_bytes, quant, bool(asked.places.get("disk")))
        return Answer(
            subject.name, subject.is_real, files.parameters, subject.survey.size_bytes,
            testbed.in_words(files.formats[0]), self._context, asked, advised, choices, notes,
        )  # fmt: skip

    def _ways(self, quant: str | None, members: Members | None) -> Iterator[Choice]:
        yield (plain := self._choice(quant, None, members))
        if drafter := self._drafter(quant, members):
            helped = self._choice(quant, drafter, members)
            yield from [helped] * (helped.tokens_per_s > _WORTH_SHOWING * plain.tokens_per_s)

    def _placings(self, quant: str | None) -> Iterator[Choice]:
        """With a card that cannot hold the model, potluck chooses between these by itself."""
        info = self._files.info(quant)
        if (hardware := self._hardware(info, quant)).cards and sum(hardware.rooms[1:]) < info.paged_bytes:
            for streams, words in ((False, "the rest on the CPU"), (True, "the rest streamed to the GPU")):
                choice = self._choice(quant, None, None, streams)
                yield replace(choice, name=f"{choice.name}, {words}")

    def _drafter(self, quant: str | None, members: Members | None) -> _Drafter | None:
        """The one that was named, or that `--draft auto` would take if it were downloaded."""
        if self._named or self._draft == "none":
            return self._named
        files, info = self._files, self._own_info(quant, members)
        hardware = self._hardware(info, quant)
        spare_bytes = hardware.cpu.room_bytes - budget.least_room_bytes(info, len(hardware.cards))
        if not members and budget.holds(info, spare_bytes, hardware.rooms[1:]):
            return None
        if not members and candidates.takes_self_draft(files, quant, hardware.accelerated, spare_bytes):
            return _Drafter(
                "auto", files.info(candidates.SELF_DRAFT_QUANT), candidates.SELF_DRAFT_QUANT, OWN_COPY_AGREES
            )
        if not (sibling := candidates.sibling_of(files, spare_bytes)):
            return None
        here = bool(sibling.folder())
        download_bytes = 0 if here else int(2 * sibling.parameters)
        return _Drafter(sibling.name, sibling.info(), candidates.DRAFT_QUANT, SMALL_MODEL_AGREES, download_bytes, here)

    def _own_info(self, quant: str | None, members: Members | None) -> ModelInfo:
        return replace(self._files.info(quant), layers=()) if members else self._files.info(quant)

    def _hardware(self, info: ModelInfo, quant: str | None, least_ram_bytes: int = 0) -> Hardware:
        return self._testbed.hardware(self._files.format_of(quant), budget.least_room_bytes(info, 0), least_ram_bytes)

    def _choice(
        self, quant: str | None, drafter: _Drafter | None, members: Members | None, streams: bool | None = None
    ) -> Choice:
        testbed, whole, info = self._testbed, self._files.info(quant), self._own_info(quant, members)
        footprint = testbed.member_footprint if members else testbed.footprint
        room_bytes = budget.least_room_bytes(info, len(self._hardware(info, quant).cards))
        room_bytes += budget.draft_bytes(drafter.info) if drafter and drafter is self._named else 0
        least_bytes, fits = footprint.quoted_bytes(room_bytes), footprint.needed_bytes(room_bytes) <= testbed.ram_bytes
        draft = None
        if drafter:
            draft = Draft.of(drafter.info, self._hardware(info, drafter.quant).cpu, self._context, drafter.agrees)
        elsewhere = partial(members.cost, whole, testbed, self._context) if members else lambda _: Cost()
        hardware = self._hardware(info, quant, 0 if fits else least_bytes)
        found = forecast(info, hardware, self._context, draft, streams, elsewhere)

        share = info.paged_bytes / whole.paged_bytes  # a pool's client fetches only what is outside the layers
        download_bytes = int(self._subject.survey.download_bytes * share) + (drafter.download_bytes if drafter else 0)
        copies_bytes = info.paged_bytes * bool(quant) + (drafter.info.paged_bytes if drafter else 0)
        words = [
            quant or ("as it is" if self._files.formats[0].quantised else "exact"),
            *["with a draft"] * bool(drafter),
            *([f"a pool of {len(members.split)}"] if members else []),
        ]
        options = ({"--quant": quant} if quant else {}) | {"--draft": drafter.option if drafter else "none"}
        places = found.places | ({"pool": whole.paged_bytes - info.paged_bytes} if members else {})
        disk_bytes = download_bytes + copies_bytes + found.spill_bytes
        return Choice(
            ", ".join(words), options | ({"--pool": "INVITE"} if members else {}), fits, least_bytes,
            1 / found.token.seconds, found.token.limited_by, places, download_bytes,
            disk_bytes, disk_bytes, len(members.split) if members else 1,
            1 / found.prompt_token.seconds,
        )  # fmt: skip
