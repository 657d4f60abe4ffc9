"""What a rig is: its description, its dynamics, its base joint and its randomization."""
