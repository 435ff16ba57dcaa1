"""The names of the phases and terms of host RAM and /dev/shm. Measurements replace terms by name."""

LOADING_WEIGHTS = "loading weights"
LOADING_DATA = "loading the dataset"
TRAINING = "training"
SAVING = "saving a checkpoint"

LAUNCHER = "launcher"
RANKS = "Python and torch"
CUDA_RUNTIME = "CUDA libraries"

MODEL_IN_RAM = "model weights"
LOADED_FILE = "loaded checkpoint"
OFFLOAD = "offloaded state"
GATHERED = "gathered model"
CPU_STEP = "model and training step"
UNIFIED = "GPU memory"

CACHE = "dataset cache"
PARSING = "file being parsed"
WORKERS = "loader workers"
WORKER_GROWTH = "cache copied on read"
WORKER_COPIES = "cache copied to workers"
OPEN_BATCHES = "batches being built"
PINNED = "pinned batches"

QUEUED_BATCHES = "queued batches"
SENT_TENSORS = "tensors sent to workers"
NCCL_BUFFERS = "NCCL buffers"
