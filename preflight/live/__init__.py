"""All that imports torch or runs the user's code, always in child processes with a time limit."""
