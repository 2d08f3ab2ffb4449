"""The part of the training state that says what went into it unchecked, and what was left out."""

import json
from dataclasses import dataclass, field
from typing import Any

from titan_elastic.protocol.messages import Roster, SharedSettings
from titan_elastic.protocol.plans import Commit


@dataclass
class Ledger:
    """It is healed and checkpointed with the weights."""

    # By replica, the step before the first one with work of it that no audit vouches for. An entry
    # outlives an incarnation, since the next one usually has the same devices.
    unaudited: dict[int, int] = field(default_factory=dict)
    # How many work units have been left out as bad batches.
    skipped_batches: int = 0

    @property
    def trusted_step(self) -> int | None:
        """The last step that has only audited work, or None if all steps do."""
        return min(self.unaudited.values(), default=None)

    def add(self, plan: Commit, settings: SharedSettings, roster: Roster) -> None:
        self.skipped_batches += len(plan.skipped)
        if not settings.audit_interval:
            self.unaudited = {}
            return
        unaudited = dict.fromkeys(plan.contributions, plan.previous_step) | self.unaudited
        # One that has retired will never be audited, and would keep an old checkpoint for ever.
        expected = {*range(roster.wanted), *plan.quorum.holders}.difference(plan.audited)
        self.unaudited = {replica: at for replica, at in unaudited.items() if replica in expected}

    def state_dict(self) -> dict[str, Any]:
        """Returns one text, because a checkpoint's keys must not depend on what it holds."""
        fields = {"unaudited": list(self.unaudited.items()), "skipped": self.skipped_batches}
        return {"ledger": json.dumps(fields)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        fields = json.loads(state_dict["ledger"])
        self.unaudited, self.skipped_batches = dict(fields["unaudited"]), fields["skipped"]
