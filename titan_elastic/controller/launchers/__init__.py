"""Ways for the controller to get hosts that run `titan-elastic worker`."""
