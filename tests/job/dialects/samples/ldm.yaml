model:
  target: lvdm.models.ddpm3d.LatentVisualDiffusion
  pretrained_checkpoint: video.ckpt
  params:
    image_size: [40, 64]
    first_stage_config:
      target: lvdm.models.autoencoder.AutoencoderKL
    unet_config:
      params:
        use_checkpoint: false
data:
  target: utils_data.DataModuleFromConfig
  params:
    batch_size: 4
    train:
      params:
        video_length: 8
        resolution: [320, 512]
lightning:
  precision: 16
  trainer:
    accumulate_grad_batches: 2
  callbacks:
    images:
      params:
        batch_frequency: 500
