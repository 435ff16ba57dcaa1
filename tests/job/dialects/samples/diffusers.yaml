pretrained_model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
resolution: 768
train_batch_size: 4
mixed_precision: fp16
use_ema: true
