"""Keeps a job's checkpoints in a folder, for any training framework (docs/checkpoints.md).

`FolderStorage` in `storage.py` is the entry. An adapter gives it `CheckpointOptions`, and a
`Serializer` that writes and reads the framework's state.

    choice.py         which checkpoint a job resumes from
    loader.py         verifies that checkpoint and loads it
    save_attempt.py   writes one checkpoint and publishes it
    folder.py         the renames that publish a checkpoint or set it aside
    cleanup.py        removes old checkpoints
"""
