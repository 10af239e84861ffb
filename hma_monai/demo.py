"""`hma-monai demo`: the whole main job on synthetic phantoms."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from .classifier.model import BUNDLES
from .core.bundles import run_bundle
from .core.files import write_csv
from .data.datasets import load_manifest
from .data.names import PHANTOM_NOTICE
from .data.phantoms import write_phantoms
from .metrics.estimates import MEAN, rows_of
from .reporting.wording import number, result_name, signed, signed_interval

PRETRAINING = "hma_dino_pretraining", ("train", "smoke", "demo")
LOCAL_LABELS = 50


def demo(output_dir: str = "runs/demo", images: int = 1000, epochs: int = 10, seed: int = 0) -> None:
    """Draw chest and fundus phantoms at two sites, pretrain a very small ViT with HMA, evaluate it and adapt it.

    Args:
        output_dir: Where the phantoms, the backbones and the reports go.
        images: Phantoms of each kind at the first site. The second site has a quarter as many, and at least 60.
        epochs: Of pretraining.
        seed: Decides the random start, the pretraining and which labels are kept. The phantoms stay the same.
    """
    root, gains = Path(str(output_dir)), []
    print(PHANTOM_NOTICE)
    for modality, classifier in BUNDLES.items():
        folder = root / modality
        print(f"\n== {modality}: drawing phantoms")
        home = write_phantoms(folder / "home", modality, images=images)
        elsewhere = write_phantoms(
            folder / "elsewhere", modality, images=max(images // 4, LOCAL_LABELS + 10), site="elsewhere"
        )
        common = {"dataset_dir": home, "cache_dir": root / "cache", "seed": seed}
        start, backbone, evaluation = folder / "random_start", folder / "backbone", folder / "evaluation"
        print(f"\n== {modality}: keeping the random start")
        run_bundle(*PRETRAINING, **common, output_dir=start, modality=modality, max_steps=0, monitor_images=0)
        print(f"\n== {modality}: pretraining, without labels")
        run_bundle(*PRETRAINING, **common, output_dir=backbone, modality=modality, epochs=epochs)
        print(f"\n== {modality}: evaluating both at home, elsewhere and with few labels")
        run_bundle(
            classifier,
            "evaluate",
            **common,
            output_dir=evaluation,
            backbone=backbone,
            compare=[start],
            ood_dirs=[elsewhere],
        )
        gains.append(pretraining_gains(pd.read_csv(evaluation / "comparison.csv")).assign(images=modality))
        print(f"\n== {modality}: training at home, and adapting to the second site with {LOCAL_LABELS} labels")
        model = folder / "classifier"
        labels = run_bundle(classifier, "train", **common, output_dir=model, backbone=backbone, report=False).labels
        common["dataset_dir"] = few_labels(elsewhere, labels, folder / "second_site.csv")
        run_bundle(classifier, "adapt", **common, model=model, output_dir=folder / "adapted")
    print("\n== What pretraining added: mean AUROC, with the paired gain's 95% interval")
    print(pd.concat(gains).set_index(["images", "test"]).to_string())
    print(f"\n{PHANTOM_NOTICE}\nOpen the reports:")
    for modality, run in product(BUNDLES, ("evaluation", "adapted")):
        print(f"  {(root / modality / run / 'report.html').resolve()}")


def few_labels(site: Path, labels: Sequence[str], table: Path) -> Path:
    """Write a `table`, beside the site's folder, in which all but the first few images are kept for testing."""
    manifest = load_manifest(site).with_labels(labels)
    rows = pd.DataFrame(manifest.targets.astype(int), columns=list(labels)).assign(
        image=[f"{site.name}/{image}" for image in manifest.images],
        patient=manifest.patients,
        split=np.where(np.arange(len(manifest)) < LOCAL_LABELS, "train", "test"),
    )
    write_csv(table, rows)
    return table


def pretraining_gains(comparison: pd.DataFrame) -> pd.DataFrame:
    """From a `comparison.csv`, whose differences are the random start's from the pretrained backbone."""
    starts = rows_of(comparison[comparison["backbone"] != comparison["baseline"]], label=MEAN, metric="auroc")
    return pd.DataFrame(
        {
            "test": result_name(row),
            "random start": number(row["value"]),
            "pretrained": number(row["value"] - row["difference"]),
            "gain": signed(-row["difference"]),
            "interval": signed_interval(-row["difference_high"], -row["difference_low"]),
        }
        for row in starts.to_dict("records")
    )
