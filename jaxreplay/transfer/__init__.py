"""Moving steps between the host and a state, or between states, a chunk at a time. All of it is eager."""
