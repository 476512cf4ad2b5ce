"""`hpcai doctor`: checks of this machine, the scheduler and the network, and a rehearsal of the course."""
