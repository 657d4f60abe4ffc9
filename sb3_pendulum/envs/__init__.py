"""The tasks as Gymnasium envs, and the SB3 adapter. Only the adapter imports torch."""
