"""Tasks as a user writes them with plain seqio, knowing nothing of ipu_t5."""

import functools

import seqio
import tensorflow as tf


def register(name, source, vocabulary, before=(), after=(), **options):
    seqio.TaskRegistry.remove(name)
    feature = seqio.Feature(vocabulary)
    return seqio.TaskRegistry.add(
        name,
        source,
        {"inputs": feature, "targets": feature},
        [*before, seqio.preprocessors.tokenize, *after, seqio.preprocessors.append_eos_after_trim],
        **options,
    )


def derived(task):
    """Registers, in a Task's place, a plain one with the same source and preprocessors."""
    seqio.TaskRegistry.remove(task.name)
    return seqio.TaskRegistry.add(task.name, task.source, task.output_features, task.preprocessors).name


def mixture(name, members, **options):
    seqio.MixtureRegistry.remove(name)
    return seqio.MixtureRegistry.add(name, members, **options)


def t5_style(pieces):
    return seqio.SentencePieceVocabulary(str(pieces), extra_ids=100)


def from_generator(pairs):
    """Its function takes no seed, and TensorFlow can't save its position."""

    def dataset_fn(split, shuffle_files):
        signature = {name: tf.TensorSpec((), tf.string) for name in ("inputs", "targets")}
        rows = functools.partial(iter, [{"inputs": source, "targets": target} for source, target in pairs])
        return tf.data.Dataset.from_generator(rows, output_signature=signature)

    return seqio.FunctionDataSource(dataset_fn, ["train", "validation"])


def from_file(path):
    return seqio.TextLineDataSource({"train": str(path), "validation": str(path)})


@seqio.map_over_dataset
def split_at_tab(line):
    fields = tf.strings.split(line, "\t")
    return {"inputs": fields[0], "targets": fields[1]}


@seqio.map_over_dataset(num_seeds=1)
def mask_some_inputs(features, seed):
    masked = tf.random.stateless_uniform(tf.shape(features["inputs"]), seed) < 0.3
    return {**features, "inputs": tf.where(masked, 2, features["inputs"])}
