"""Pictures of a rig: 2D frames, video and the live viewer."""
