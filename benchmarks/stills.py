"""The methods on still images: each digit of MNIST as normal, photographs, and known classes."""

import argparse
import functools
import shutil
import time
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import vadcli
from benchmarks.common import (
    create_parser,
    parse_arguments,
    print_header,
    print_row,
    unpack_image_dataset,
)
from benchmarks.published import compute_reject_fraction, write_score_variant
from vadcli.baselines.transformers_backbone import TransformersBackbone
from vadcli.evaluation.metrics import compute_roc

OUTLIER_FRACTIONS = (0.1, 0.2, 0.3, 0.4, 0.5)
PAPER_COLUMNS = (*(f"{fraction:.0%}" for fraction in OUTLIER_FRACTIONS), "AUC", "Reject region")
PAPER_WIDTH_STEPS = 600


def score_test_images(directory: Path, model: Path) -> tuple[np.ndarray, np.ndarray, list]:
    """Return the true class, the score and the predicted class of every test image."""
    results = model.with_suffix("")
    shutil.rmtree(results, ignore_errors=True)
    files, scores, predicted_classes = zip(
        *vadcli.score(directory / "test", model, results)[0].stills, strict=True
    )
    return np.array([int(file[0]) for file in files]), np.array(scores), predicted_classes


def split_unlabeled(directory: Path, digit: int) -> tuple[list[Path], list[Path]]:
    """Return half of a digit's images as normal, and the rest plus 10% outliers as unlabeled."""
    digit_paths = sorted((directory / "train" / str(digit)).iterdir())
    others = sorted(
        path for path in (directory / "train").glob("*/*") if path.parent.name != str(digit)
    )
    selected_indices = np.random.default_rng(digit).choice(
        len(others), len(digit_paths[1::2]) // 9, replace=False
    )
    return digit_paths[::2], digit_paths[1::2] + [others[index] for index in selected_indices]


def train_image_model(
    options: argparse.Namespace, name: str, normal: object, **settings: object
) -> Path:
    model = options.work / "stills" / f"{name}.safetensors"
    if not (options.reuse and model.exists()):
        vadcli.train(
            normal, model, stills=True, overwrite=True, **{"seed": options.seeds[0]} | settings
        )
    return model


def measure_one_class(options: argparse.Namespace, name: str) -> None:
    directory, aucs = unpack_image_dataset(options, "mnist"), []
    for digit in range(10):
        normal, settings = directory / "train" / str(digit), {"method": name}
        if name == "ulsif":
            normal, settings["unlabeled"] = split_unlabeled(directory, digit)
        classes, scores, _ = score_test_images(
            directory, train_image_model(options, f"{name}{digit}", normal, **settings)
        )
        aucs.append(compute_roc(classes != digit, scores).auc)
    print_header("MNIST AUC", *map(str, range(10)), "Mean")
    print_row(name, *(f"{auc:.3f}" for auc in aucs), float(np.mean(aucs)))


def compute_best_f1(normal: np.ndarray, outliers: np.ndarray) -> float:
    """Return the F1 score of the normal class at the best threshold."""
    order = np.argsort(np.concatenate([normal, outliers]), kind="stable")
    accepted_counts = np.cumsum(order < len(normal))
    return float((2 * accepted_counts / (np.arange(1, len(order) + 1) + len(normal))).max())


def measure_paper_method(options: argparse.Namespace) -> None:
    """Measure D(R(x)) for every seed, and the paper's other scores for the first seed."""
    directory, aucs = unpack_image_dataset(options, "mnist"), {}
    table = {"dx": [], "drx": [], "error": [], "latent": []}
    print_header("rd-paper, MNIST AUC", *map(str, range(10)), "Mean")
    for seed in options.seeds:
        for digit in range(10):
            normal = directory / "train" / str(digit)
            path = train_image_model(
                options, f"paper{digit}-{seed}", normal, method="rd-paper", seed=seed
            )
            for score in table if seed == options.seeds[0] else ["drx"]:
                metrics = compute_paper_metrics(directory, write_score_variant(path, score), digit)
                aucs[score, digit] = metrics[-2]
                if seed == options.seeds[0]:
                    table[score].append(metrics)
        digit_aucs = [aucs["drx", digit] for digit in range(10)]
        print_row(f"seed {seed}", *(f"{auc:.3f}" for auc in digit_aucs), float(np.mean(digit_aucs)))
    print_header("rd-paper, F1 at outliers of", *PAPER_COLUMNS)
    for score, rows in table.items():
        print_row(score, *np.mean(rows, 0))
    print_row(
        "always normal",
        *(2 * (1 - fraction) / (2 - fraction) for fraction in OUTLIER_FRACTIONS),
        0.5,
        "",
    )


def compute_paper_metrics(directory: Path, model: Path, digit: int) -> list[float]:
    """Return the values of `PAPER_COLUMNS`. The reject region uses balanced classes."""
    classes, scores, _ = score_test_images(directory, model)
    normal = scores[classes == digit]
    others = np.random.default_rng(digit).permutation(scores[classes != digit])
    f1 = [
        compute_best_f1(normal, others[: round(len(normal) * fraction / (1 - fraction))])
        for fraction in OUTLIER_FRACTIONS
    ]
    balanced_scores = np.concatenate([normal, others[: len(normal)]])
    reject_fraction = compute_reject_fraction(
        np.arange(len(balanced_scores)) >= len(normal), balanced_scores
    )
    return [*f1, compute_roc(classes != digit, scores).auc, reject_fraction]


def measure_paper_width(options: argparse.Namespace) -> None:
    """Train with the paper's layers and width, on one digit."""
    directory, start_time = unpack_image_dataset(options, "mnist"), time.process_time()
    settings = {"method": "rd-paper", "networks": "paper", "width": 64, "latent": 256}
    path = train_image_model(
        options, "paper-width", directory / "train" / "2", **settings, steps=PAPER_WIDTH_STEPS
    )
    print_header(
        f"Digit 2, {time.process_time() - start_time:.0f} CPU s of training", *PAPER_COLUMNS
    )
    for score in ("dx", "drx"):
        print_row(score, *compute_paper_metrics(directory, write_score_variant(path, score), 2))


def measure_caltech(options: argparse.Namespace) -> None:
    """Each seed draws its normal classes. A third of their images are held out, and are tested
    against an equal number of the clutter class."""
    root = options.data / "stills" / "caltech101"
    names = sorted(path.name for path in root.iterdir() if path.name != "clutter")
    print_header("Caltech-101", "Classes", "Seeds' AUC", "Mean AUC", "Mean F1", "Max CPU s")
    for method, class_count in product(("rd", "rd-paper", "svdd"), (1, 3, 5)):
        table = []
        for seed in options.seeds:
            rng = np.random.default_rng(seed)
            image_paths = [
                path
                for name in rng.permutation(names)[:class_count]
                for path in sorted((root / name).iterdir())
            ]
            held_out_paths = image_paths[::3]
            clutter = rng.permutation(sorted((root / "clutter").iterdir()))[: len(held_out_paths)]
            directory = options.work / "stills" / f"caltech{class_count}-{seed}"
            for label, paths in enumerate((held_out_paths, clutter)):
                (directory / "test" / str(label)).mkdir(parents=True, exist_ok=True)
                for index, path in enumerate(paths):
                    shutil.copy(path, directory / "test" / str(label) / f"{index}{path.suffix}")
            normal = [path for path in image_paths if path not in held_out_paths]
            start_time = time.process_time()
            model = train_image_model(
                options, f"{directory.name}-{method}", normal, method=method, seed=seed
            )
            cpu_s = time.process_time() - start_time
            labels, scores, _ = score_test_images(directory, model)
            f1 = compute_best_f1(scores[labels == 0], scores[labels == 1])
            table.append((compute_roc(labels == 1, scores).auc, f1, cpu_s))
        aucs, f1_scores, cpu_times = np.array(table).T
        seed_aucs = " ".join(f"{auc:.3f}" for auc in aucs)
        print_row(
            method, class_count, seed_aucs, aucs.mean(), f1_scores.mean(), round(cpu_times.max())
        )


def measure_training_time(options: argparse.Namespace) -> None:
    photographs = sorted((options.data / "stills" / "caltech101").glob("*/*"))[:750]
    start_time = time.process_time()
    vadcli.train(photographs, options.work / "timed.safetensors", stills=True, overwrite=True)
    print_header("Photographs", "CPU s of training")
    print_row(len(photographs), round(time.process_time() - start_time))


def memoize_forward(forward: object) -> object:
    """The backbone is frozen, so all runs can share its features of an image."""
    features_by_key: dict[bytes, torch.Tensor] = {}

    @functools.wraps(forward)
    def memoized_forward(self: TransformersBackbone, pixels: torch.Tensor) -> torch.Tensor:
        keys = [image[:, ::4, ::4].byte().numpy().tobytes() for image in pixels]
        if missing_indices := [
            index for index, key in enumerate(keys) if key not in features_by_key
        ]:
            features_by_key.update(
                zip(
                    (keys[index] for index in missing_indices),
                    forward(self, pixels[missing_indices]),
                    strict=True,
                )
            )
        return torch.stack([features_by_key[key] for key in keys])

    return memoized_forward


def measure_membership(options: argparse.Namespace, name: str) -> None:
    """Each seed draws its five known classes. The other dataset's test split is the reference."""
    directory = unpack_image_dataset(options, name)
    other_directory = unpack_image_dataset(options, "cifar" if name == "mnist" else "mnist")
    reference = options.work / "stills" / f"reference_for_{name}"
    for path in (
        path
        for label in (other_directory / "test").iterdir()
        for path in sorted(label.iterdir())[:80]
    ):
        (reference / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, reference / path.parent.name)
    variants = {
        "plain fine-tuning": {"membership_weight": 0},
        "+ membership loss": {},
        "+ reference set": {"membership_weight": 0, "reference": reference},
        "+ both": {"reference": reference},
    }
    backbone = {"backbone": "microsoft/resnet-50"} if name == "cifar" else {}
    print_header(
        f"membership on {name}",
        *(f"Seed {seed}" for seed in options.seeds),
        "Mean AUC",
        "Known-class accuracy",
    )
    with patch.object(
        TransformersBackbone, "forward", memoize_forward(TransformersBackbone.forward)
    ):
        for variant, settings in variants.items():
            aucs, accuracies = [], []
            for seed in options.seeds:
                normal_classes = np.random.default_rng(seed).permutation(10)[:5]
                normal = [directory / "train" / str(label) for label in normal_classes]
                model = train_image_model(
                    options,
                    f"{name}{seed}{variant}",
                    normal,
                    method="membership",
                    seed=seed,
                    **settings,
                    **backbone,
                )
                classes, scores, predicted_classes = score_test_images(directory, model)
                aucs.append(compute_roc(~np.isin(classes, normal_classes), scores).auc)
                accuracies.append(
                    (np.array(predicted_classes, int) == classes)[
                        np.isin(classes, normal_classes)
                    ].mean()
                )
            print_row(variant, *aucs, float(np.mean(aucs)), float(np.mean(accuracies)))


def main() -> None:
    parts = {
        **{
            name: functools.partial(measure_one_class, name=name)
            for name in ("rd", "svdd", "ulsif")
        },
        "rd-paper": measure_paper_method,
        "paper-width": measure_paper_width,
        "caltech": measure_caltech,
        "training-time": measure_training_time,
        "membership-mnist": functools.partial(measure_membership, name="mnist"),
        "membership-cifar": functools.partial(measure_membership, name="cifar"),
    }
    options = parse_arguments(create_parser(__doc__, list(parts)))
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
