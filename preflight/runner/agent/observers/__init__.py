"""The parts of the agent that listen to the hooks and report events. They change nothing that the script does."""
