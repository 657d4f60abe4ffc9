"""System identification: fitting a rig to recordings of it."""
