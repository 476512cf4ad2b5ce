"""What each technique saves: `hk.ladder`, `hk.scaling` and `hk.dry_run`."""
