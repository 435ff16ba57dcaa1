"""Whole runs with evaluations and saves, in each common style: python jobs.py NAME"""

import sys

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(3, 224, 224), index % 1000


def loaders():
    return DataLoader(Images(128_000), 32, shuffle=True, num_workers=2), DataLoader(Images(5000), 32, num_workers=2)


def resnet():
    import torchvision

    return torchvision.models.resnet50()


def epochs():
    model, (training, validation) = resnet().cuda(), loaders()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(90):
        model.train()
        for images, labels in training:
            optimizer.zero_grad()
            cross_entropy(model(images.cuda()), labels.cuda()).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = sum((model(images.cuda()).argmax(1) == labels.cuda()).sum() for images, labels in validation)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "right": right}, "last.pt")


def lightning():
    import pytorch_lightning as pl

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = resnet()

        def training_step(self, batch, index):
            return cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("loss", cross_entropy(self.model(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    pl.Trainer(max_epochs=90, devices=1, enable_progress_bar=False).fit(Classifier(), *loaders())


def trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def rows(count):
        return [{"input_ids": [1] * 512, "labels": [1] * 512}] * count

    schedule = {"eval_strategy": "steps", "eval_steps": 1000, "save_steps": 500, "save_total_limit": 2}
    arguments = TrainingArguments("out", num_train_epochs=3, bf16=True, report_to=[], **schedule)
    arguments._n_gpu = 1
    Trainer(GPT2LMHeadModel(GPT2Config()), arguments, train_dataset=rows(50_000), eval_dataset=rows(2000)).train()


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(), resnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model, optimizer, training, validation = accelerator.prepare(model, optimizer, *loaders())
    for _ in range(90):
        model.train()
        for images, labels in training:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(images), labels))
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for images, labels in validation:
                accelerator.gather_for_metrics((model(images).argmax(1), labels))
        accelerator.save_state("out")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
