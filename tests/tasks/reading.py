"""What a Task holds, and how it scores given outputs, without a model."""

from ipu_t5.core.tensorflow import seqio


def rows(name, split="validation", limit=None):
    dataset = seqio.TaskRegistry.get(name).source.get_dataset(split, shuffle=False)
    return list(dataset.take(limit or -1).as_numpy_iterator())


def pairs(name, split="validation", limit=None):
    return [(row["inputs"].decode(), row["targets"].decode()) for row in rows(name, split, limit)]


def scores(name, outputs, split="validation"):
    task = seqio.TaskRegistry.get(name)
    examples = [{**row, "targets_pretokenized": row["targets"]} for row in rows(name, split, len(outputs))]
    targets = [task.postprocess_fn(row["targets"].decode(), example=row, is_target=True) for row in examples]
    found = [task.postprocess_fn(text, example=row, is_target=False) for text, row in zip(outputs, examples)]
    return without_tokenizers(dict(item for metric in task.metric_fns for item in metric(targets, found).items()))


def without_tokenizers(result):
    return {name: value for name, value in result.items() if not name.endswith("_tokenizer")}


def shares(mixture):
    """Of the Tasks that can be trained on."""
    rates = {task.name: mixture.get_rate(task) for task in mixture.tasks if "train" in task.splits}
    return {name: rate / sum(rates.values()) for name, rate in rates.items()}
