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
