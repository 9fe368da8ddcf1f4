"""Merged updates and snapshots on their way to volunteers, from the seeders that the real host would name."""

import random
from collections.abc import Callable, Sequence

from bench.simulator.links import Flow, Process, Transfer
from bench.simulator.world import Machine, World, until
from potluck.volunteer import swarm
from potluck.volunteer.pacing import SEEDING, SENDING, SNAPSHOT_EVERY
from potluck.volunteer.store import CHUNK_BYTES

_SNAPSHOT_UPDATES = 32 / 4.125  # a float32 base, in 4-bit updates
Held = Callable[[Machine], float | None]  # the bytes of a file that a seeder has; None if it never will


class Downloads:
    def __init__(self, world: World) -> None:
        self._world, self._rounds, self._chance = world, world.rounds, random.Random(0)
        self._every = SNAPSHOT_EVERY * world.traffic.fragments
        self.merged_bytes: dict[int, int] = {}  # by version
        self._free = {True: SEEDING, False: SENDING}  # the host's slots, for seeders and for others
        self._waiting: dict[bool, list[tuple[int, float, str]]] = {True: [], False: []}

    def follow(self, machine: Machine) -> Process:
        if machine.fetched < 0:
            yield from self._snapshot(machine)
        while True:
            if machine.fetched == self._rounds.version:
                if machine.seeds and not machine.started:
                    self._world.seeders.append(machine)
                machine.started = True
                yield from until(lambda: machine.fetched < self._rounds.version)
            yield from self._merged(machine, machine.fetched + 1)

    def _snapshot(self, machine: Machine) -> Process:
        """The first base is made from the model's files, which only the host has here."""
        version = self._rounds.version - self._rounds.version % self._every
        transfer = Transfer(self._world.traffic.down_bytes * self._world.traffic.fragments * _SNAPSHOT_UPDATES)

        def held(seeder: Machine) -> float | None:
            return transfer.size_bytes if seeder.first <= version <= seeder.fetched < version + self._every else None

        yield from self._download(machine, transfer, version, self._any_seeders() if version else (), held)
        machine.fetched = machine.first = version

    def _merged(self, machine: Machine, version: int) -> Process:
        transfer, is_new = Transfer(self.merged_bytes[version]), version >= self._rounds.version - 1

        def held(seeder: Machine) -> float | None:
            if seeder.fetched >= version:
                return transfer.size_bytes if max(seeder.first, seeder.fetched - self._every) < version else None
            if seeder.fetching and seeder.fetching[0] == version:  # less the pieces that are on their way
                return max(0.0, seeder.fetching[1].moved_bytes - swarm.LANES * CHUNK_BYTES)
            return 0.0 if is_new else None

        machine.fetching = version, transfer
        sources = self._parents(machine) if is_new else self._any_seeders()
        yield from self._download(machine, transfer, version, sources, held)
        machine.fetched, machine.fetching = version, None
        machine.busy_s += machine.exchange_s

    def _any_seeders(self) -> list[Machine]:
        return self._chance.sample(self._world.seeders, min(len(self._world.seeders), swarm.MOST_LISTED))

    def _parents(self, machine: Machine) -> list[Machine]:
        world = self._world
        order = {one.name: one for one in (*world.seeders, *world.machines)}
        return [
            order[name] for name in swarm.parents([*order], len(world.seeders), world.exchange().direct, machine.name)
        ]

    def _download(
        self, machine: Machine, transfer: Transfer, version: int, sources: Sequence[Machine], held: Held
    ) -> Process:
        lanes = min(swarm.LANES, len(swarm.pieces(int(-(-transfer.size_bytes // CHUNK_BYTES)))))
        while not transfer.is_done:
            limits = {one: limit for one in sources if not one.gone and (limit := held(one)) is not None}
            if not limits:
                yield from self._from_host(machine, transfer, version)
                return
            ahead = sorted((one for one in limits if limits[one] > transfer.moved_bytes), key=limits.__getitem__)
            yield [Flow(transfer, one, machine, "seeded", lanes / len(ahead), limits[one]) for one in ahead]

    def _from_host(self, machine: Machine, transfer: Transfer, version: int) -> Process:
        seeds, ticket = machine.seeds and machine.started, (version, self._world.now, machine.name)
        self._waiting[seeds].append(ticket)
        try:
            yield from until(lambda: self._free[seeds] and ticket in sorted(self._waiting[seeds])[: self._free[seeds]])
        finally:
            self._waiting[seeds].remove(ticket)
        self._free[seeds] -= 1
        try:
            while not transfer.is_done:
                yield [Flow(transfer, self._world.host, machine, "host_sent")]
        finally:
            self._free[seeds] += 1
