"""`titan-elastic export`: turns a checkpoint into a folder that `transformers` loads."""
