"""Tools that only contributors run. They are not in the wheel."""
