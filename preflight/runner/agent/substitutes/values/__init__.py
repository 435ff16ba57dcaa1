"""Values for the tensors of the virtual GPU, which runs no kernel."""
