"""The parts of the agent that stand in for what is not here: the GPU, its values and the other ranks."""
