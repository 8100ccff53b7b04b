"""Generation of a first config for `init`, and of a simulated project for `demo`."""
