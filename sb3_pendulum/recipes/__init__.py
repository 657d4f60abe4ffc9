"""Recipes, which join a task and a learner: settings, wrappers, features and the training loop."""
