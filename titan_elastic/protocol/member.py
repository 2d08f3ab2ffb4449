"""What one replica remembers from round to round."""

from dataclasses import dataclass, field, replace

from titan_elastic.protocol import history
from titan_elastic.protocol.admission import admitted, is_settled
from titan_elastic.protocol.decide import decide
from titan_elastic.protocol.messages import (
    Action,
    Contribution,
    Plan,
    Report,
    Round,
    SharedSettings,
    StateVersion,
)

_TRANSFER_TRIES = 6


@dataclass
class Member:
    """The fields mean what they do in `Report`."""

    rules: SharedSettings
    replica: int
    token: str
    committed_term: int = 0
    settings: str = ""
    round: int = 0
    term: int = 0
    cohort: tuple[str, ...] = ()
    group: str | None = None
    mark: StateVersion | None = None
    shares: list[Contribution] = field(default_factory=list)
    spoiled: list[int] = field(default_factory=list)
    exhausted: bool = False
    saved: int = 0
    failed_saves: int = 0
    save_error: str = ""
    closed: str | None = None
    # True from a commit for as long as this replica has been in every quorum since. Only such a
    # witness knows that the absent have not gone on without it.
    witness: bool = False
    quorum_id: int = 0
    # The members of each transfer that has failed since one last worked.
    failed_with: list[tuple[str, ...]] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.mark.step if self.mark else 0

    def report(
        self,
        *,
        checksum: int | None = None,
        leaving: bool = False,
        failing: bool = False,
        stored: int | None = None,
        saving: int = 0,
        pauses_saving: bool = False,
        heals_behind: bool = False,
    ) -> Report:
        self.round += 1
        return Report(
            replica=self.replica,
            token=self.token,
            round=self.round,
            settings=self.settings,
            term=self.term,
            cohort=self.cohort,
            committed_term=self.committed_term,
            group=self.group,
            mark=self.mark,
            checksum=checksum,
            shares=tuple(self.shares),
            spoiled=tuple(self.spoiled),
            exhausted=self.exhausted,
            leaving=leaving,
            failing=failing,
            heals_behind=heals_behind,
            stored=stored,
            saved=self.saved,
            saving=saving,
            failed_saves=self.failed_saves,
            save_error=self.save_error,
            pauses_saving=pauses_saving,
            closed=self.closed,
        )

    def observe(self, round_: Round, same_lighthouse: bool) -> Plan:
        """Derives the plan for a round that holds this replica's latest report."""
        members = admitted(round_.reports)
        present = tuple(report.token for report in members)
        if self.token not in present:
            if is_settled(self.rules, round_, members):
                return Plan(Action.REFUSE, members=members)
            reason = "the replicas' settings differ, and those yet to come will decide"
            return Plan(Action.WAIT, reason, members=round_.reports)
        round_ = replace(round_, reports=members)
        plan = decide(self.rules, round_)
        # The lighthouse counts up by one at each change of members, so a gap is a missed quorum.
        self.witness &= same_lighthouse and round_.quorum_id - self.quorum_id in (0, 1)
        self.quorum_id = round_.quorum_id
        if plan.term:
            self.term, self.cohort, self.group = plan.term, present, plan.group
            self.witness &= self.replica in plan.holders
            self.note_saved(plan.saved)
            self.saved = plan.saved
            if self.replica in plan.corrupt:
                self.adopt(None)
            elif self.replica not in plan.holders:
                self.adopt(self.mark)
            elif plan.action in (Action.COMPUTE, Action.COMMIT, Action.SAVE) and not plan.ending:
                self.shares = list(plan.shares.get(self.replica, ()))
        elif self.witness and history.holds(self.mark, plan.mark):
            self.cohort = tuple(token for token in self.cohort if token in present)
        else:
            self.witness = False
        return plan

    def adopt(self, mark: StateVersion | None) -> None:
        """Takes on a state, or none while tensors are half overwritten. Old work is void."""
        self.mark = mark
        self.shares, self.spoiled = [], []
        self.exhausted, self.closed = False, None
        if mark and mark.step:
            self.committed_term = max(self.committed_term, mark.term)

    def originate(self, plan: Plan, step: int, positions: tuple[int, ...]) -> None:
        """Starts a history, from new weights or from a checkpoint."""
        self.adopt(StateVersion(plan.term, step, history.digest(plan.group), positions))
        self.saved = step

    def finish_slot(self, share: Contribution, merge: bool) -> None:
        if merge and self.shares:
            last = self.shares.pop()
            share = replace(
                share,
                slots=last.slots + share.slots,
                tokens=last.tokens + share.tokens,
                valid_tokens=last.valid_tokens + share.valid_tokens,
                loss_sum=last.loss_sum + share.loss_sum,
                max_loss=max(last.max_loss, share.max_loss),
                cursor_bytes=max(last.cursor_bytes, share.cursor_bytes),
            )
        self.shares.append(share)

    def drop_shares(self) -> None:
        """Gives up the finished work, so that the next plan has its slots computed again."""
        self.shares = []

    def note_saved(self, step: int) -> None:
        """Call when a checkpoint of this history is known to be published."""
        if step > self.saved:
            self.saved, self.failed_saves, self.save_error = step, 0, ""

    def save_failed(self, error: str) -> None:
        self.failed_saves, self.save_error = self.failed_saves + 1, error

    def close(self, ending: Action) -> None:
        """Call when this replica has published the last checkpoint for that ending."""
        self.closed, self.failed_saves, self.save_error = ending, 0, ""

    def transfer_worked(self) -> None:
        self.failed_with.clear()

    def transfer_failed(self, plan: Plan) -> bool:
        """Returns False if this replica should give up its place, to see if that helps the rest.

        Nobody can tell whose link is at fault, so joiners give up first, then holders in turn.
        """
        self.group = None
        self.failed_with = [m for m in self.failed_with if m == self.cohort] + [self.cohort]
        order = sorted(plan.members, key=lambda m: (m.replica in plan.holders, -m.replica))
        turn = [member.replica for member in order].index(self.replica)
        return len(self.failed_with) < _TRANSFER_TRIES * (1 + turn)

    def commit(self, plan: Plan) -> None:
        """Call once the exchange has succeeded, which shows that all members saw this plan."""
        self.adopt(plan.outcome)
        self.witness = True
