"""A real rig: the board's firmware, its serial protocol, and the procedures that run over it."""
