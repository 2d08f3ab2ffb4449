"""The line of text that tells a person of an event, on the console and in an alert."""

from titan_elastic.job import events
from titan_elastic.report.formatting import figure, plural


def _other_than_wanted(event: events.Resized) -> str:
    """Returns how the job's replicas differ from those numbered below `wanted`."""
    regular, actual = set(range(event.wanted)), set(event.replicas)
    parts = [f"{event.wanted} wanted"]
    for word, numbers in ("with", actual - regular), ("without", regular - actual):
        if numbers:
            parts.append(f"{word} replica {' and '.join(map(str, sorted(numbers)))}")
    return ", ".join(parts)


def _where_to_look(fault: events.Fault) -> str:
    places = [
        f"at {fault.location}" if fault.location else "",
        f"log: {fault.log}" if fault.log else "",
    ]
    return f" ({'; '.join(filter(None, places))})" if any(places) else ""


def _spike_figures(spike: events.Spike) -> str:
    pairs = {
        "highest loss": (spike.loss, spike.usual_loss),
        "gradient norm": (spike.grad_norm, spike.usual_grad_norm),
    }
    return ", ".join(
        f"{name} {value:.3g} (usually up to {usual:.3g})"
        for name, (value, usual) in pairs.items()
        if value is not None and usual is not None
    )


def describe(event: events.Event) -> str | None:
    """Returns the text for an event, or None for one that is only logged."""
    match event:
        case events.JobStarted():
            return "\n".join([*event.description, f"logs and events: {event.run_dir}"])
        case events.Layout():
            return "\n".join(event.description)
        case events.Resized(wanted=wanted, replicas=replicas):
            line = f"resizing to {plural(len(replicas), 'replica')}"
            return (
                line if replicas == list(range(wanted)) else f"{line}: {_other_than_wanted(event)}"
            )
        case events.Adopted(interim=True):
            return f"the controller was lost, and an interim one on {event.host} has the job"
        case events.Adopted():
            return f"adopted the running job at step {event.step}"
        case events.HostJoined():
            return f"host {event.host} has joined"
        case events.SpareReady():
            return f"a spare is ready on {', '.join(event.hosts)}"
        case events.HostLost():
            return f"host {event.host} is lost: {event.cause}"
        case events.HostReleased():
            return f"host {event.host} is free: {event.reason}"
        case events.Quarantined():
            return f"WARNING host {event.host} is quarantined: {event.reason}"
        case events.Slow(replica=replica):
            return f"WARNING replica {replica} takes {event.times:.2f} times as long as its peers"
        case events.Injected():
            return f"drill: {event.kind} at step {event.step}"
        case events.Fault(replica=None):
            return f"FAULT the {event.process}: {event.cause}{_where_to_look(event)}"
        case events.Fault():
            when = f"after step {event.step}" if event.step else "at start-up"
            who = f"replica {event.replica}, rank {event.rank}"
            if event.host not in (None, "localhost"):
                who += f" on {event.host}"
            return f"FAULT {who}, {when}: {event.cause}{_where_to_look(event)}"
        case events.BatchSkipped():
            unit = f"unit {event.unit} of slot {event.slot}"
            return f"WARNING step {event.step} leaves out {unit}. Its rows are in {event.files}"
        case events.Spike():
            outcome = "Its update is left out" if event.skipped else "It was trained on"
            spike = f"step {event.step} has a spike from the data: {_spike_figures(event)}"
            return f"WARNING {spike}. {outcome}. Its rows are in {event.files}"
        case events.Validation():
            return f"validation at step {event.step}: loss {figure(event.loss, '.4f')}"
        case events.JobEnded():
            return ": ".join(filter(None, [f"{event.outcome} at step {event.step}", event.reason]))
        case events.NotFinite():
            slot = f"slot {event.slot} of step {event.step}"
            return f"FAULT replica {event.replica}: {slot} is not finite and will be computed again"
        case events.Corrupt():
            state = f"its state at step {event.step}"
            return f"FAULT replica {event.replica}: {state} fails the checksum vote"
        case events.Rejoined():
            when = f"{event.seconds:.1f} s after it went out"
            return f"replica {event.replica} is back at step {event.step}, {when}"
        case events.Restored(finished=True):
            return f"the checkpoint of step {event.step} already finishes this job"
        case events.Restored(from_snapshot=True):
            return f"loaded the snapshot of step {event.step} from memory"
        case events.Restored():
            return f"loaded the checkpoint of step {event.step}"
        case events.Rewind():
            return f"going back from step {event.from_step} to step {event.to_step}"
        case events.Checkpoint():
            return f"saved the checkpoint of step {event.step}"
        case events.CheckpointFailed():
            return f"WARNING no checkpoint of step {event.step}: {event.cause}"
        case events.Waiting():
            return f"waiting: {event.reason}"
        case events.Busy():
            return f"no step for now: {event.reason}"
        case events.Warning():
            return f"WARNING {event.text}"
        case events.Stopping(signal=None):
            return "stopping after this step"
        case events.Stopping(signal="SIGUSR1"):
            return "SIGUSR1: stopping after this step"
        case events.Stopping():
            return f"{event.signal}: stopping after this step; once more to stop at once"
    return None
