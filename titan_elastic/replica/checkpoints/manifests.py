"""Tells what a checkpoint holds, even if its manifest is missing or damaged."""

import contextlib

from titan_elastic.job import checkpoint_index as index
from titan_elastic.job.checkpoint_index import CheckpointManifest, Damaged, Entry
from titan_elastic.replica.checkpoints.integrity import saved_keys
from titan_elastic.replica.checkpoints.options import OPTIMIZER


def readable_manifest(entry: Entry) -> CheckpointManifest | None:
    """Returns the checkpoint's manifest, or None if that is missing or damaged."""
    try:
        return index.read_manifest(entry.path)
    except Damaged:
        return None


def manifest_or_guess(entry: Entry) -> CheckpointManifest:
    """Returns the checkpoint's manifest, or else one that is inferred from its files.

    It does not raise for damage, which shows when the checkpoint is verified.
    """
    if manifest := readable_manifest(entry):
        return manifest
    weights_only = False
    # Step 0 is a seed checkpoint. It has only weights too, but training can begin from it.
    if entry.step and not (entry.path / index.MANIFEST).exists():
        with contextlib.suppress(Damaged):
            is_hugging_face_export = not (entry.path / index.METADATA).exists()
            weights_only = is_hugging_face_export or not any(
                key.startswith(f"{OPTIMIZER}.") for key in saved_keys(entry.path)
            )
    return CheckpointManifest(entry.step, weights_only=weights_only)
