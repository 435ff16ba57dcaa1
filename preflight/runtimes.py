"""The line that sets a limit to `size` GiB, by runtime."""

MEMORY_LINES = {
    "docker": "docker run --memory={size}g ...",
    "kubernetes": "resources: {{limits: {{memory: {size}Gi}}}}",
    "slurm": "#SBATCH --mem={size}G",
}
SHM_LINES = {
    "docker": "docker run --shm-size={size}g ...",
    "kubernetes": "volumes: [{{name: shm, emptyDir: {{medium: Memory, sizeLimit: {size}Gi}}}}]\n"
    "volumeMounts: [{{name: shm, mountPath: /dev/shm}}]",
    "host": "sudo mount -o remount,size={size}G /dev/shm",
}


def limit_lines(kind: str, runtime: str | None, gib: int) -> str:
    """Return the lines that give `host` or `shm` memory this size; every runtime's, where this one has none."""
    lines = SHM_LINES if kind == "shm" else MEMORY_LINES
    if runtime in lines:
        return lines[runtime].format(size=gib)
    return "\n".join(f"# {name}\n{line.format(size=gib)}" for name, line in lines.items())
