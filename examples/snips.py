"""Trains t5-small to turn a request to a voice assistant into JSON, and scores it with and without constraints.

    python examples/snips.py path/to/snips runs/snips

The data is SNIPS (Coucke et al. 2018) as Goo et al. 2018 split it: {train,valid,test}/{seq.in,seq.out,label}.
"""

import argparse
import json
import time
from pathlib import Path

import jsonschema

import ipu_t5
from ipu_t5 import metrics

# Each name becomes a word that is one of T5's tokens. That shortens the targets, which are most of the work.
ACTIONS = {
    "AddToPlaylist": "add", "BookRestaurant": "book", "GetWeather": "weather", "PlayMusic": "play", "RateBook": "rate",
    "SearchCreativeWork": "search", "SearchScreeningEvent": "show",
}  # fmt: skip
SLOTS = {
    "album": "album", "artist": "by", "best_rating": "best", "city": "city", "condition_description": "weather",
    "condition_temperature": "temp", "country": "country", "cuisine": "style", "current_location": "current",
    "entity_name": "name", "facility": "feature", "genre": "music", "geographic_poi": "area",
    "location_name": "theater", "movie_name": "film", "movie_type": "format", "music_item": "media",
    "object_location_type": "site", "object_name": "title", "object_part_of_series_type": "part",
    "object_select": "which", "object_type": "type", "party_size_description": "people", "party_size_number": "size",
    "playlist": "list", "playlist_owner": "owner", "poi": "point", "rating_unit": "unit", "rating_value": "value",
    "restaurant_name": "restaurant", "restaurant_type": "venue", "served_dish": "food", "service": "service",
    "sort": "sort", "spatial_relation": "where", "state": "state", "timeRange": "time", "track": "track",
    "year": "year",
}  # fmt: skip


def read(folder):
    """Rows such as {"text": " play abba", "json": {"action": "play", "by": " abba"}}.

    A value keeps the space before it, and so has the same tokens as in the text. A slot that recurs has a list.
    """
    files = ((folder / name).read_text(encoding="utf-8").splitlines() for name in ("seq.in", "seq.out", "label"))
    rows = []
    for line, tags, intent in zip(*files):
        slots = {}
        for word, tag in zip(line.split(), tags.split()):
            if tag.startswith("B-"):
                slots.setdefault(SLOTS[tag[2:]], []).append("")
            if tag != "O":
                slots[SLOTS[tag[2:]]][-1] += f" {word}"
        values = {slot: spans[0] if len(spans) == 1 else spans for slot, spans in slots.items()}
        rows.append({"text": " " + " ".join(line.split()), "json": {"action": ACTIONS[intent.strip()], **values}})
    return rows


def schema_of(rows):
    """Each action, with the slots that it has in these rows. As `patternProperties`, they may come in any order."""
    slots = {}
    for row in rows:
        slots.setdefault(row["json"]["action"], set()).update(row["json"].keys() - {"action"})
    value = {"type": ["string", "array"], "items": {"type": "string"}}
    return {
        "anyOf": [
            {
                "type": "object",
                "properties": {"action": {"const": action}},
                "required": ["action"],
                "patternProperties": {f"^({'|'.join(sorted(names))})$": value},
                "additionalProperties": False,
            }
            for action, names in sorted(slots.items())
        ]
    }


class TimeLimit(ipu_t5.Callback):
    """Ends the run after so many minutes. Its `rate` falls to 0 by then, whatever the machine's speed."""

    def __init__(self, minutes):
        self.seconds, self.start = 60 * minutes, time.monotonic()

    def share_left(self):
        return max(0.0, 1 - (time.monotonic() - self.start) / self.seconds)

    def rate(self, step):
        return 0.005 * min(1, (step + 1) / 30) * self.share_left()

    def on_step(self, run, record):
        if not self.share_left():
            run.stop("the time is up")


def train(rows, model_dir, model_spec, minutes):
    limit = TimeLimit(minutes)
    model = ipu_t5.Model(
        model_dir,
        model_spec,
        batch_size=8,
        learning_rate_schedule=limit.rate,
        dropout_rate=0,  # It sees each row only once or twice.
        variable_filter=r"^(encoder|decoder)\.",  # The embeddings stay as they are, apart from the new braces'.
        callbacks=[limit],
    )
    history = model.train(ipu_t5.Dataset(rows, inputs="text", targets="json"), steps=1_000_000)
    print(f"{len(history)} steps on {sum(step['examples'] for step in history)} rows.")


def makes_up_a_value(output, text):
    values = (value for slot, value in output.items() if slot != "action")
    return any(span not in text for value in values for span in ([value] if isinstance(value, str) else value))


def report(model, rows, schema, **options):
    texts, targets = [row["text"] for row in rows], [json.dumps(row["json"]) for row in rows]
    start = time.process_time()
    outputs = model.predict(texts, **options)
    seconds = time.process_time() - start
    validator = jsonschema.Draft202012Validator(schema)
    parsed = [
        (json.loads(x), text) for x, text in zip(outputs, texts) if metrics.json_validity([], [x])["json_validity"]
    ]
    valid = [(output, text) for output, text in parsed if validator.is_valid(output)]
    scores = {
        "valid": 100 * len(valid) / len(rows),
        "made_up": sum(makes_up_a_value(*pair) for pair in valid),
        **metrics.json_exact_match(targets, outputs),
        **metrics.json_f1(targets, outputs),
        "cpu_seconds": seconds,
    }
    print("Constrained:" if options else "Free:", {name: round(score, 2) for name, score in scores.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("model_dir")
    parser.add_argument("--model_spec", default="google-t5/t5-small")
    parser.add_argument("--minutes", type=float, default=45, help="How long to train. With 0, it only scores.")
    parser.add_argument("--split", default="test", choices=["valid", "test"])
    args = parser.parse_args()

    training_rows = read(args.data_dir / "train")
    if args.minutes:
        train(training_rows, args.model_dir, args.model_spec, args.minutes)
    model, rows, schema = ipu_t5.load(args.model_dir), read(args.data_dir / args.split), schema_of(training_rows)
    model.predict(rows[0]["text"])  # So that neither time includes loading the weights.
    report(model, rows, schema)
    report(model, rows, schema, json_schema=schema, extractive=True)


if __name__ == "__main__":
    main()
