"""What is to be loaded, and how far that has got: the mode, each epoch's order, and the state."""
