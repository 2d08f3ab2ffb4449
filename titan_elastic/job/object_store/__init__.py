"""Makes a prefix in object storage look like a checkpoint folder, with renames that are atomic.

client.py   the requests, with a deadline
names.py    what each checkpoint is called, and how that is changed
path.py     `StorePath`, which stands in for `pathlib.Path`
"""
