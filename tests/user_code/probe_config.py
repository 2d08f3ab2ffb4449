"""The `[probe]` section, added through `job.custom_config_module`."""

from dataclasses import dataclass, field


@dataclass
class Probe:
    rows: int = 4800
    finite: bool = False
    streaming: bool = False
    own_loader: bool = False
    dropout: float = 0.0
    tie_and_freeze: bool = False
    unused_parameter: bool = False
    # So much state for so little compute that heals are overlapped with steps.
    ballast: bool = False
    batch_norm: bool = False
    # A replacement starts only once the others have stepped without it, or said that they wait.
    late_replacement: bool = False
    # Keeps a job that has no end from taking all of the CPU. No order of events may rest on it.
    step_seconds: float = 0.0
    first_batch_seconds: float = 0.0
    validation_seconds: float = 0.0
    records_validation: bool = False
    poisoned_row: int = -1
    # Ranges such as "8-16", of rows that have bytes which no other row has.
    garbled_rows: list[str] = field(default_factory=list)
    # From this step on, this rank of replica 1 adds 0.001 to an activation, in every incarnation.
    wrong_from_step: int = 0
    wrong_rank: int = 0
    # Replica 1 raises once, with this text.
    raises_at_step: int = 0
    exception_text: str = ""
    failing_row: int = -1
    # Replicas that stick in their first forward pass: once, or in every incarnation.
    stuck_once: list[str] = field(default_factory=list)
    stuck_always: list[str] = field(default_factory=list)
    # The first process that reads this row waits for ever.
    stuck_row: int = -1
    # A data stream that is opened at a cursor waits while this file exists.
    seek_waits_for: str = ""
    # These replicas take 0.1 s longer for each microbatch.
    slow_replicas: list[str] = field(default_factory=list)


@dataclass
class JobConfig:
    probe: Probe = field(default_factory=Probe)
