"""What runs on a real rig: policies, and the estimator, supervisor and safety filter around them."""
