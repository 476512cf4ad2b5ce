"""Saving and resuming. Read in this order: saver, training_state, checkpoint_folder, save_timer, state."""
