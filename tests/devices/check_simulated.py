"""Runs the checks of scripts/check_gpu.py on simulated devices, and writes their rows to a JSON file.

python check_simulated.py FOLDER TEXT_ENCODER
"""

import json
import re
import sys
from pathlib import Path

import pandas as pd
from simulated_gpu import simulated_gpu

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))

from check_gpu import run_checks
from gpu_checks import Check, Jobs, checks_for

CARDS = {  # the device, whether it has bf16, and the checks that it runs
    "bf16": ("cuda", True, "^(?!torchrun|compiled|head (sngp|heteroscedastic),|pretraining with (softmax|gumbel),)"),
    "fp16": ("cuda", False, "with hma|resumed|fine-tuning, auto|head linear, auto|embeddings"),
    "mps": ("mps", False, "head heteroscedastic|evaluation|own inferer|embeddings|heat|adapt|labelling|zero-shot"),
}


def zero_shot(jobs, **keys):
    """Training must run on the device, but the scores that are compared are those of one model."""
    task = dict(labels=["Cardiomegaly", "Atelectasis", "Consolidation"], unseen_labels=["Edema"], epochs=1)
    task |= dict(backbone=str(jobs.backbone()), text_encoder=sys.argv[2], components=4, report=False)
    task |= dict(bootstrap_resamples=20)
    jobs.run("chest_xray_zero_shot", ["train"], task | keys)
    model = jobs.run("chest_xray_zero_shot", ["train"], task | keys | dict(device="cpu"))
    output = jobs.run(model, ["inference"], keys)
    return pd.read_csv(output / "predictions.csv")["score"].to_numpy()


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    jobs = Jobs(folder)
    for card, (kind, bf16, wanted) in CARDS.items():
        jobs.finished = {name: output for name, output in jobs.finished.items() if '"device": "cpu"' in name}
        with simulated_gpu(kind, bf16) as gpu:
            checks = [*checks_for(gpu.device), Check("zero-shot", zero_shot, 0.02)]
            rows = run_checks([check for check in checks if re.search(wanted, check.name)], jobs, kind)
        results[card] = {"rows": rows, "products": sorted(map(str, gpu.products))}
    (folder / "results.json").write_text(json.dumps(results))
