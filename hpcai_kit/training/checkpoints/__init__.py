"""Saving and resuming. Read in this order: resuming, save_timer, checkpoint_folder, state, weights_file."""
