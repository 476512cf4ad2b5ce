"""`hpcai plan` and its subcommands."""
