"""The smoke tests of `--live`, each in a child process with a time limit."""
