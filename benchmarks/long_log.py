"""Writes the event log of a job that never ran, in the order that a controller would."""

import json
import math
import random

from titan_elastic.job.event_file import FILE_NAME, VERSION

TRACEBACK = "Traceback (most recent call last):\n" + '  File "model.py", line 1, in forward\n' * 400
KINDS = (
    ("signal", "killed by SIGKILL", "", 0.03),
    ("out of memory", "torch.OutOfMemoryError: HIP out of memory", TRACEBACK, 0.1),
    ("hang", "stuck in forward and backward for 10 s", TRACEBACK, 10.0),
    ("host lost", "a host was lost: no sign of life for 4 s", "", 4.0),
)
STEPS_OUT = 6


def write_log(folder, replicas, steps, faults, name="A made-up job", ends=True):
    """Steps take a second. Returns the seconds that they account for, and the wall time."""
    dice, now = random.Random(steps), 1.8e9
    failing = {(index + 1) * steps // (faults + 1) for index in range(faults)}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / FILE_NAME).open("w") as log:

        def write(after, type, **fields):
            nonlocal now
            now += after
            print(
                json.dumps({"v": VERSION, "time": round(now, 4), "type": type, **fields}), file=log
            )

        def start(replica):
            write(0, "replica_started", replica=replica, pids=[1], hosts=[f"node{replica:03}"])

        everyone = list(range(replicas))
        job = {"pid": 1, "ranks": 8, "run_dir": str(folder), "description": [], "name": name}
        write(0, "job_started", group_size=replicas, steps=steps, **job)
        for replica in everyone:
            start(replica)
        now, term, present, victim, back_at = now + 20, 1, everyone, 0, 0
        for step in range(1, steps + 1):
            if step in failing:
                victim, (kind, cause, detail, detect) = dice.randrange(replicas), dice.choice(KINDS)
                where = {"replica": victim, "host": f"node{victim:03}", "rank": dice.randrange(8)}
                what = {"kind": kind, "cause": cause, "detail": detail, "detect_seconds": detect}
                write(0.4 + detect, "fault", process="trainer", step=step - 1, **where, **what)
                now += 0.5
                start(victim)
                present = [replica for replica in everyone if replica != victim]
                term, back_at = term + 1, step + STEPS_OUT
            if step == back_at:
                write(0.3, "healed", replica=victim, step=step - 1, donors=[0], seconds=0.3)
                term, present = term + 1, everyone
            loss = 2 + 8 / math.sqrt(1 + 100 * step / steps) + dice.gauss(0, 0.03)
            commit = {"term": term, "lineage": f"{dice.getrandbits(64):016x}", "loss": loss}
            commit |= {"tokens": 65536 * replicas, "replicas": present, "slots": everyone}
            write(1 if present is everyone else 2, "step", step=step, **commit)
            if step == back_at:
                write(0, "rejoined", replica=victim, step=step, seconds=2.0 * STEPS_OUT)
        if ends:
            ending = {"faults": faults, "restarts": faults, "reason": "", "detail": ""}
            write(2, "job_ended", outcome="finished", step=steps, checksum=steps, **ending)
    return steps, now - 1.8e9
