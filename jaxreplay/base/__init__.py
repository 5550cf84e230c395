"""What every other folder stands on: settings, nodes, the step, the validator, and forms of loops."""
