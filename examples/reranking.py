"""Fine-tunes a reranker in monoT5's way, and measures it before and after.

    python examples/reranking.py --train_file train.csv --test_file test.csv --output_dir runs/reranker

Each row of a table has a query, a document, and 1 if it is relevant or 0. The columns' default names are TrecQA's.
"""

import argparse
import collections
import random

import ipu_t5
from ipu_t5 import metrics


def read_rows(file, args):
    columns = (ipu_t5.read_texts(file, name) for name in (args.query_column, args.document_column, args.label_column))
    return [(query, document, int(label)) for query, document, label in zip(*columns) if query.strip()]


def candidates(rows):
    """Each query's documents and their labels, if it has both kinds. They are shuffled, since a file may be sorted."""
    by_query = collections.defaultdict(list)
    for query, document, label in random.Random(0).sample(rows, len(rows)):
        by_query[query].append((document, label))
    return {query: pairs for query, pairs in by_query.items() if len({label > 0 for _, label in pairs}) == 2}


def report(name, source, queries):
    model = ipu_t5.load(source)
    scores = [model.rank(query, [document for document, _ in pairs]) for query, pairs in queries.items()]
    labels = [[label for _, label in pairs] for pairs in queries.values()]
    results = {
        **metrics.mean_average_precision(labels, scores),
        **metrics.mean_reciprocal_rank(labels, scores),
        **metrics.ndcg(labels, scores, k=10),
    }
    print(f"{name}, on {len(queries)} queries:", ", ".join(f"{key} {value:.1f}" for key, value in results.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train_file", "test_file", "output_dir"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--query_column", default="qtext")
    parser.add_argument("--document_column", default="atext")
    parser.add_argument("--label_column", default="label")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    queries = candidates(read_rows(args.test_file, args))
    report("Untuned", args.model, queries)

    rows = [
        {"query": query, "document": document, "relevant": "true" if label > 0 else "false"}
        for query, document, label in read_rows(args.train_file, args)
    ]
    # Few candidates are relevant, so `balance` repeats those.
    pairs = ipu_t5.Dataset(
        rows, inputs="Query: {query} Document: {document} Relevant:", targets="relevant", balance=True
    )
    ipu_t5.Model(args.output_dir, args.model, batch_size=16, learning_rate_schedule=3e-4).train(pairs, args.steps)
    report("Fine-tuned", args.output_dir, queries)


if __name__ == "__main__":
    main()
