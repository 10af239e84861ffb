"""The measurements behind the manual's figures: `python scripts/benchmark.py NAME [--help]`."""

import sys
from importlib import import_module

import fire

# name: (its module in benchmarks/, what it measures). Only that module is imported: the others would count in memory.
BENCHMARKS = {
    "pretraining": ("pretraining", "images/s and memory of DINO, beside lightly + timm"),
    "views": ("parts", "the time to make DINO's views, beside lightly"),
    "attention": ("parts", "the cost of each attention variant"),
    "features": ("throughput", "images/s of a frozen encoder, beside timm"),
    "fine_tuning": ("throughput", "images/s of fine-tuning, beside timm"),
    "evaluation": ("throughput", "the time of a whole evaluation, beside timm + scikit-learn"),
    "probe": ("probe", "the time of the linear probe, beside scikit-learn"),
    "metrics": ("metrics", "the time of the bootstrap, beside scikit-learn, and of the report"),
    "commands": ("commands", "the time of every job, as a command and from Python"),
    "inference": ("inference", "the memory and time of prediction as an export grows"),
    "data": ("data", "the time to read tables, build the pixel cache and find fundus fields"),
    "dicom": ("dicom", "the time and memory to read a PACS export as it grows"),
    "server": ("labelling", "the time of MONAI Label's requests"),
    "worklist": ("labelling", "the time of the labelling page's requests"),
    "heads": ("classifiers", "the scores of each head"),
    "encoders": ("classifiers", "the scores of encoders, sizes and poolings"),
    "uncertainty": ("classifiers", "how well each source of uncertainty finds errors"),
    "heat_maps": ("heat_maps", "how often a map's peak lies on the finding, beside Grad-CAM"),
    "copies": ("copies", "how well copies are told from other images"),
    "active_learning": ("active_learning", "scores against labels spent, by uncertainty and at random"),
    "adaptation": ("adaptation", "scores at a new site against labels spent there"),
    "zero_shot": ("zero_shot", "zero-shot scores from an encoder fine-tuned on the seen labels"),
}


def main(name: str = "--help", *arguments: str) -> None:
    if name in BENCHMARKS:
        benchmark = getattr(import_module(f"benchmarks.{BENCHMARKS[name][0]}"), name)
        fire.Fire({name: benchmark}, [name, *arguments], "benchmark.py")
        return
    print("usage: python scripts/benchmark.py NAME [--help]\n")
    print("\n".join(f"  {known:17}{summary}" for known, (_, summary) in BENCHMARKS.items()))
    if name not in ("--help", "-h"):
        sys.exit(f"There is no benchmark '{name}'.")


if __name__ == "__main__":
    main(*sys.argv[1:])
