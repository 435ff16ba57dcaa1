"""Kubernetes and Compose files: what a container is given, and the launch command inside."""
