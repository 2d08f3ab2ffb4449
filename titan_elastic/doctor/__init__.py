"""The process of `titan-elastic doctor`, which checks that this host can run a job."""
