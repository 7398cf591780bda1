"""Fine-tune an ImageNet ResNet-18 on a folder of images, laid out as FOLDER/<class>/*.jpg."""

import argparse
import sys

from huggingface_hub import hf_hub_download

import pullback as pb
from pullback import data, nn, optim, train

REPOSITORY = "timm/resnet18.a1_in1k"
NORMALIZE = data.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])


class Block(nn.Module):
    """Two convolutions and a shortcut. The attributes have the names that the file gives them."""

    def __init__(self, inputs: int, width: int) -> None:
        stride = width // inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm(width), nn.BatchNorm(width)
        self.downsample = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm(width))

    def __call__(self, x: pb.Tensor) -> pb.Tensor:
        y = nn.relu(self.bn1(self.conv1(x)))
        return nn.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Body(nn.Module):
    """From `(batch, height, width, 3)` to 512 features."""

    def __init__(self) -> None:
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1, self.shrink = nn.BatchNorm(64), nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512), Block(512, 512))
        self.pool = nn.GlobalAvgPool()

    def __call__(self, x: pb.Tensor) -> pb.Tensor:
        x = self.shrink(nn.relu(self.bn1(self.conv1(x))))
        return self.pool(self.layer4(self.layer3(self.layer2(self.layer1(x)))))


class ResNet18(nn.Module):
    def __init__(self) -> None:
        self.body, self.head = Body(), nn.Linear(512, 1000)

    def __call__(self, images: pb.Tensor) -> pb.Tensor:
        return self.head(self.body(images))


def pretrained() -> ResNet18:
    """Return the model with its weights for ImageNet's 1000 classes, 47 MB from Hugging Face."""
    model, path = ResNet18(), hf_hub_download(REPOSITORY, "model.safetensors")
    nn.load_weights(model, path, layout="torch", rename={"fc": "head", "": "body"})
    return model


def loaders(images: data.ImageFolder, size: int, batch_size: int) -> dict[str, data.Loader]:
    """Hold out a fifth of the images. The others get a random crop and flip."""
    training, held_out = data.split(images, [0.8, 0.2])
    if not len(held_out):
        raise data.DataError(f"{len(images)} images are too few to hold some out.")
    varied = data.RandomResizedCrop(size, scale=(0.4, 1)), data.RandomHorizontalFlip()
    training = data.map(training, *varied, NORMALIZE, field=0)
    held_out = data.map(held_out, data.Resize(size), data.CenterCrop(size), NORMALIZE, field=0)
    return {
        # Equal batches compile once, and none is too small for BatchNorm.
        "train": data.Loader(
            training, min(batch_size, len(training)), shuffle=True, drop_last=True
        ),
        "valid": data.Loader(held_out, batch_size),
    }


def main(arguments: list[str] | None = None) -> train.Learner:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds a folder of images for each class")
    parser.add_argument("--frozen-epochs", type=int, default=2, help="of the new head alone")
    parser.add_argument("--epochs", type=int, default=5, help="in all")
    parser.add_argument("--size", type=int, default=224, help="an image's side, in pixels")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--run-dir", help="keep a log and snapshots here, and resume from them")
    parser.add_argument("--save", metavar="FILE", help="write the final weights as safetensors")
    options = parser.parse_args(arguments)

    pb.random.seed(0)
    images = data.ImageFolder(options.folder)
    batches = loaders(images, options.size, options.batch_size)
    model = pretrained()
    model.head = nn.Linear(512, len(images.classes))
    learner = train.Learner(
        model,
        optim.AdamW(lr=3e-3, groups={"body.*": {"lr": 1e-4}}),
        loss=nn.cross_entropy,
        metrics=[train.accuracy],
        run_dir=options.run_dir,
        **batches,
    )
    model.body.freeze()
    learner.fit(epochs=min(options.frozen_epochs, options.epochs))
    model.body.unfreeze()
    learner.fit(epochs=options.epochs)
    print(f"Held-out accuracy: {learner.evaluate(batches['valid'])['accuracy']:.4f}")
    if options.save:
        nn.save_weights(model, options.save)
    return learner


if __name__ == "__main__":
    try:
        main()
    except (pb.PullbackError, OSError) as error:
        sys.exit(str(error))
