"""Stores what the user accepted and dropped in `review`, for every later migration of the project."""

from dataclasses import replace

from codemods.proposals import Proposal
from codemods.results import Finding, Rewrite
from migrate_ddp.git.repository import Repository
from migrate_ddp.project import records


class Decisions:
    def __init__(self, repository: Repository) -> None:
        # No branch's folder can have this name, since git forbids the leading dot.
        self._file = repository.records / ".decisions.json"
        self._project = repository.prefix or "."
        self.accepted: dict[str, bool] = records.read(self._file).get(self._project, {})
        """Maps each of `Proposal.keys` to True (accepted) or False (dropped)."""
        self._dropped: set[Finding] = set()

    def about(self, proposal: Proposal) -> bool | None:
        """Returns False if any part of the proposal was dropped, True if all were accepted, else None."""
        known = {self.accepted.get(key) for key in proposal.keys}
        return False if False in known else True if known == {True} else None

    def choose(self, proposal: Proposal) -> bool:
        """Whether to apply a proposal: the user's decision, or else its default."""
        decision = self.about(proposal)
        if decision is False:
            self._dropped.update(proposal.findings)
        return proposal.by_default if decision is None else decision

    def remember(self, proposal: Proposal, accepted: bool) -> None:
        self.accepted |= dict.fromkeys(sorted(proposal.keys), accepted)
        records.write(self._file, records.read(self._file) | {self._project: self.accepted})

    def noted_in(self, rewrite: Rewrite) -> Rewrite:
        """Adds "Dropped in review" to the findings whose fix the user dropped."""
        remaining = (
            replace(finding, message=f"{finding.message} (Dropped in review.)")
            if finding in self._dropped
            else finding
            for finding in rewrite.remaining
        )
        return replace(rewrite, remaining=tuple(remaining))
