"""What a volunteer needs of a pool that holds its layers. It then trains the whole model, and never a slice."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from potluck.model.files import ModelFiles
from potluck.net.membership.messages import Description
from potluck.net.membership.mirror import Mirror
from potluck.training.learner import Learner
from potluck.training.setup import Setup, Terms


class RemoteLayers(Protocol):
    def check_model(self, run: Description, from_scratch: bool) -> None:
        """Refuse a pool of another model than the run's."""

    def own_share(self) -> float:
        """The share of the model's parameters that lie outside the layers, and so stay on this machine."""

    def open_files(self, mirror: Mirror) -> ModelFiles:
        """This machine's part of the run's model."""

    def open_learner(self, setup: Setup, terms: Terms, on_wait: Callable[[], None]) -> AbstractContextManager[Learner]:
        """Wait for the layers. After a StateLostError from the learner, another must be opened."""

    def is_member_leaving(self) -> bool:
        """Whether one was about to rest at the last step. It stays until all the learner's weights have been read."""
