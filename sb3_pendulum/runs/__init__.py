"""Run directories: training into them, reading them, and running their policies."""
