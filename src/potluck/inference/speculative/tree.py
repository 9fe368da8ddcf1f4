"""A tree of drafted tokens. Its root, node -1, is the last token of the text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from potluck.model.forward_batch import ForwardBatch

ROOT = -1
_MAX_PROB = 0.98  # below 1, so that a node is always less likely than its parent


@dataclass(frozen=True)
class Node:
    token: int
    parent: int
    depth: int  # 1 for the root's children
    draft_prob: float  # the drafter's probability that this token follows its parent
    path_prob: float  # the calibrated probability that the whole path to here is accepted


@dataclass
class Tree:
    calibration: float = 1.0  # accepted tokens for each one that the draft probabilities predicted
    nodes: list[Node] = field(default_factory=list)

    def add(self, token: int, parent: int, draft_prob: float) -> int:
        depth, path_prob = (0, 1.0) if parent == ROOT else (self.nodes[parent].depth, self.nodes[parent].path_prob)
        path_prob *= min(_MAX_PROB, draft_prob * self.calibration)
        self.nodes.append(Node(token, parent, depth + 1, draft_prob, path_prob))
        return len(self.nodes) - 1

    def only(self, indices: Sequence[int]) -> "Tree":
        """A tree of some of the nodes, which are given from the likeliest down.

        It is numbered depth first, so its likeliest path lies in the KV cache as text does, and need not be moved.
        """
        ranks: dict[int, tuple[int, ...]] = {ROOT: ()}  # of each node's ancestors and itself
        for rank, index in enumerate(indices):
            ranks[index] = (*ranks[self.nodes[index].parent], rank)
        tree, places = Tree(self.calibration), {ROOT: ROOT}
        for index in sorted(indices, key=ranks.__getitem__):
            node = self.nodes[index]
            places[index] = tree.add(node.token, places[node.parent], node.draft_prob)
        return tree

    def children(self, parent: int) -> dict[int, int]:
        """Each child's node, by its token."""
        return {node.token: index for index, node in enumerate(self.nodes) if node.parent == parent}

    def path(self, index: int) -> list[int]:
        """The tokens from the root to a node."""
        return [] if index == ROOT else [*self.path(self.nodes[index].parent), self.nodes[index].token]

    def paths(self) -> list[list[int]]:
        """The root's path, which is empty, and then each node's."""
        paths: list[list[int]] = [[]]
        for node in self.nodes:
            paths.append([*paths[node.parent + 1], node.token])
        return paths

    def batch(self, sequence: int, length: int, indices: Sequence[int], slots: dict[int, int]) -> ForwardBatch:
        """Nodes as a batch after `length` tokens of text. `slots` has the root and the nodes fed, and gains these."""
        for index in indices:
            slots[index] = length - 1 + len(slots)
        nodes = [self.nodes[index] for index in indices]
        positions = tuple(length - 1 + node.depth for node in nodes)
        parents = tuple(slots[node.parent] for node in nodes)
        return ForwardBatch((sequence,) * len(nodes), positions, parents, (length,) * len(nodes), tentative=bool(nodes))
