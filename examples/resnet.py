"""Fine-tune an ImageNet ResNet-18 on a folder of images, laid out as FOLDER/<class>/*.jpg."""

import argparse
import sys

import pullback as pb
from pullback import data, models, nn, optim, train

NORMALIZE = data.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])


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
    parser.add_argument("--model", default="microsoft/resnet-18", help="a name or a folder")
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
    model = models.from_pretrained(options.model, classes=images.classes)
    learner = train.Learner(
        model,
        optim.AdamW(lr=3e-3, groups={"resnet.*": {"lr": 1e-4}}),
        loss=nn.cross_entropy,
        metrics=[train.accuracy],
        run_dir=options.run_dir,
        **batches,
    )
    model.resnet.freeze()
    learner.fit(epochs=min(options.frozen_epochs, options.epochs))
    model.resnet.unfreeze()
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
