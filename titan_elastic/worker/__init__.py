"""The process that lends a cluster host to a controller: `titan-elastic worker`."""
