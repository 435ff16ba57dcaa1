mode: train
model: yolo11n.pt
data: birds.yaml
imgsz: 320
batch: 8
device: 0,1
cache: true
