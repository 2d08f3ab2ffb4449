"""Ways to come by hosts that run `titan-elastic worker`."""
