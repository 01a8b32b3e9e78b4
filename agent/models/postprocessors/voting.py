"""Majority voting, as in DLBCNet."""

import numpy as np

from agent.models.postprocessors.base import PostProcessor, ensemble_label


class Voting(PostProcessor):
    name = "voting"

    def adjust(
        self, members: np.ndarray, output: np.ndarray | None, pool_weight: np.ndarray | float
    ) -> np.ndarray:
        """Make the members' vote the label. With no majority, the first member decides.

        Where the mean prefers another class, the two change places, which keeps the uncertainty.
        """
        votes = members.argmax(-1)
        support = (votes[..., None] == votes[..., None, :]).sum(-1)
        winner = np.take_along_axis(votes, support.argmax(-1)[..., None], -1)[..., None]
        leader, classes = ensemble_label(members), np.arange(members.shape[-1])
        order = np.where(classes == leader, winner, np.where(classes == winner, leader, classes))
        return np.take_along_axis(members, order, -1)
