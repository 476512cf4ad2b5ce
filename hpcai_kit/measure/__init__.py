"""Time, memory and communication of a training step, measured from inside the learner's own loop."""
