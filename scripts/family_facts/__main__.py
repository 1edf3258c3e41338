"""`python -m scripts.family_facts [MODEL_TYPE...]` writes the entries of these model types, or of all."""

import sys
import warnings

import transformers

from scripts.family_facts.writing import DATA, VERSION_FILE, entry_texts
from scripts.tiny_models import model_types


def main(*chosen: str) -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    if not chosen:
        for path in DATA.glob("*.toml"):
            path.unlink()
        VERSION_FILE.write_text(f"{transformers.__version__}\n", encoding="utf-8")
    for model_type in chosen or model_types():
        try:
            texts = entry_texts(model_type)
        except Exception as error:  # some default configs make no model, and each fails in its own way
            print(f"{model_type} gets no entry: {' '.join(str(error).split())[:160]}")
            continue
        for name, text in texts.items():
            path = DATA / f"{name}.toml"
            # Of several wrappers with one decoder, the first describes it.
            if name == model_type or chosen or not path.exists():
                path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
