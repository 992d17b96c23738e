"""What a handoff is and when it is valid. Pure functions and values: no I/O, no clock, no torch."""
