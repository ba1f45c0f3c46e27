"""Transformers' text for a model's folder."""

import transformers

TEXTS = ["red cat runs here", "blue dog sleeps there green bird sings", "cat cat cat cat cat", "green bird"]


def generated(folder, texts, **settings):
    """What `generate` gives for each text, by the folder's generation config and these settings."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    outputs = (model.generate(**tokenizer(text, return_tensors="pt"), **settings)[0] for text in texts)
    return [tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False) for ids in outputs]
