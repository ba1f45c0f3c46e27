"""Scores a model, with no tuning, on built-in Tasks' whole validation splits.

    IPU_T5_DATA_DIR=... python benchmarks/untuned.py --output_dir runs/untuned

Each Task's result and predictions are kept in the output folder, so a second call goes on where the first stopped.
"""

from __future__ import annotations

import argparse
import collections
import json
from pathlib import Path
from typing import Any

import ipu_t5

# The quickest come first.
TASKS = [
    *("super_glue_cb", "super_glue_copa", "super_glue_wsc", "glue_wnli", "glue_wnli_simple_eval", "glue_cola"),
    *("glue_sst2", "glue_rte", "super_glue_rte", "super_glue_wic", "glue_mrpc", "glue_stsb", "glue_qnli"),
    *("wmt_t2t_ende", "super_glue_boolq", "super_glue_multirc"),
]


def measure(model: ipu_t5.Model, task: str, folder: Path) -> dict[str, Any]:
    [result] = model.eval(task, summary_dir=folder, max_length=256 if task.startswith(("wmt", "cnn")) else 32)
    targets, predictions, outputs = (
        (folder / f"{task}_{suffix}").read_text(encoding="utf-8").splitlines()
        for suffix in ("targets", "0_predictions", "0_outputs")
    )
    return {
        "rows": len(targets),
        "metrics": {name: value for name, value in result.items() if name != "step" and not isinstance(value, str)},
        "correct": sum(target == found for target, found in zip(targets, predictions)),
        "commonest_outputs": collections.Counter(outputs).most_common(3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--model_spec", default="google-t5/t5-small")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/untuned"))
    arguments = parser.parse_args()
    estimator = ipu_t5.TorchEstimator(precision="float32")
    model = ipu_t5.Model(arguments.output_dir / "model", arguments.model_spec, estimator=estimator)
    print("| Task | Rows | Scores | Commonest output |\n|---|---|---|---|")
    for task in arguments.tasks:
        saved = arguments.output_dir / f"{task}.json"
        if not saved.exists():
            saved.write_text(json.dumps(measure(model, task, arguments.output_dir)))
        result = json.loads(saved.read_text())
        scores = ", ".join(f"{name} {value:.1f}" for name, value in result["metrics"].items())
        text, count = result["commonest_outputs"][0]
        print(f"| `{task}` | {result['rows']:,} | {scores} | {text:.30} ({count:,}) |", flush=True)


if __name__ == "__main__":
    main()
