"""Sound checkpoints from llm-compressor, auto-round and ModelOpt, for `benchmarks.cells`.

    python benchmarks/other_quantizers.py FOLDER [PATTERN]

Run it in an environment that has those three tools, since they pin their own versions. It needs no GPU.
`FOLDER/dense-N` is SmolLM2-135M-Instruct cut to N blocks, and `FOLDER/NAME-N` is quantized from that.
"""

import re
import shutil
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALL_BLOCKS, FEW_BLOCKS = 30, 3
TOKENS = 256
TUNING_STEPS = 40


def fit_torch_to_the_cpu():
    """Most CPUs emulate bfloat16 products, at a tenth of the speed. And pinning memory needs a GPU."""
    linear = torch.nn.functional.linear

    def widened(inputs, weight, bias=None):
        return linear(inputs.float(), weight.float(), None if bias is None else bias.float()).to(inputs.dtype)

    torch.nn.functional.linear = widened
    torch.Tensor.pin_memory = lambda tensor: tensor


def dense_model(folder, blocks):
    path = folder / f"dense-{blocks}"
    if not path.exists():
        AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=blocks).save_pretrained(path)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(path)
    return AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)


def samples(tokenizer, count):
    root = Path(__file__).parents[1]
    pages = [root / "weighbridge/verifiers/model/sample.txt", root / "LICENSE"]
    ids = tokenizer("\n".join(page.read_text() for page in pages), return_tensors="pt").input_ids[0]
    return ids[: len(ids) // TOKENS * TOKENS].reshape(-1, TOKENS)[:count]


def llm_compressor(method, scheme, model, tokenizer, out, **weights):
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    # SmolLM2's width is no multiple of 128.
    weights = ({"group_size": 64} if group.weights.group_size == 128 else {}) | weights
    group.weights = type(group.weights)(**group.weights.model_dump() | weights)
    rounder = GPTQModifier if "gptq" in method else QuantizationModifier
    recipe = [AWQModifier(n_grid=10)] if "awq" in method else []
    recipe += [SmoothQuantModifier(smoothing_strength=0.8)] if "smooth" in method else []
    recipe += [rounder(config_groups={"group_0": group}, ignore=["lm_head"])]
    data = {}
    if method != "rtn":
        ids = samples(tokenizer, 12 if "gptq" in method else 2)
        dataset = Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        data = {"dataset": dataset, "num_calibration_samples": len(ids), "max_seq_length": TOKENS}
    oneshot(model=model, processor=tokenizer, recipe=recipe, **data)
    model.save_pretrained(out, save_compressed=True)


def auto_round(layout, scheme, model, tokenizer, out, **options):
    from auto_round import AutoRound

    ids = samples(tokenizer, 8)[:, :128]
    settings = {"iters": TUNING_STEPS, "nsamples": len(ids), "seqlen": 128, "batch_size": 1} | options
    rounder = AutoRound(
        model, tokenizer, scheme=scheme, dataset=list(ids[:, None]), enable_torch_compile=False, **settings
    )
    scratch = out.with_name("scratch")
    rounder.quantize_and_save(str(scratch), format=layout)
    next(scratch.rglob("config.json")).parent.rename(out)
    shutil.rmtree(scratch, ignore_errors=True)


def modelopt(config, model, tokenizer, out):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    quantization.quantize(model, getattr(quantization, config), lambda it: it.model(samples(tokenizer, 2)))
    export_hf_checkpoint(model, export_dir=out)


FEW = {
    "llmc-gptq-w4": partial(llm_compressor, "gptq", "W4A16"),
    "llmc-awq-w4-asym": partial(llm_compressor, "awq", "W4A16_ASYM"),
    "llmc-smooth-gptq-w8a8": partial(llm_compressor, "smooth gptq", "W8A8"),
    "autoround-w4-gptq": partial(auto_round, "auto_gptq", "W4A16", group_size=64),
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "llmc-gptq-w2-asym": partial(llm_compressor, "gptq", "W4A16_ASYM", num_bits=2, group_size=32),
    "llmc-gptq-w3": partial(llm_compressor, "gptq", "W4A16", num_bits=3),
    "llmc-gptq-nvfp4": partial(llm_compressor, "gptq", "NVFP4"),
    "llmc-gptq-w4-channel": partial(llm_compressor, "gptq", "W4A16", strategy="channel", group_size=None),
    "llmc-gptq-fp8": partial(llm_compressor, "gptq", "FP8"),
    "llmc-smooth-w8a8": partial(llm_compressor, "smooth", "W8A8"),
    "llmc-rtn-w4-mse": partial(llm_compressor, "rtn", "W4A16", observer="mse"),
    "llmc-rtn-w2": partial(llm_compressor, "rtn", "W4A16", num_bits=2),
    "llmc-rtn-w8": partial(llm_compressor, "rtn", "W8A16"),
    "llmc-rtn-fp8-block": partial(llm_compressor, "rtn", "FP8_BLOCK", block_structure=[64, 64]),
    "llmc-rtn-mxfp4": partial(llm_compressor, "rtn", "MXFP4A16"),
    "autoround-w2-gptq": partial(auto_round, "auto_gptq", "W2A16", group_size=32),
    "autoround-w4-asym-awq": partial(auto_round, "auto_awq", "W4A16", group_size=64, sym=False),
    "autoround-w8-ct": partial(auto_round, "llm_compressor", "W8A16", group_size=64),
    "autoround-w3-gptq": partial(auto_round, "auto_gptq", "W3A16", group_size=64),
    "autoround-nvfp4-ct": partial(auto_round, "llm_compressor", "NVFP4"),
    "autoround-rtn-w4-gptq": partial(auto_round, "auto_gptq", "W4A16", group_size=64, iters=0),
    "llmc-awq-gptq-w4": partial(llm_compressor, "awq gptq", "W4A16"),
    "autoround-w4-long-gptq": partial(auto_round, "auto_gptq", "W4A16", group_size=64, iters=200),
    "autoround-w4-search-gptq": partial(auto_round, "auto_gptq", "W4A16", group_size=64, enable_alg_ext=True),
    "modelopt-fp8-channel": partial(modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
}
WHOLE = {
    "llmc-rtn-w4": partial(llm_compressor, "rtn", "W4A16"),
    "llmc-gptq-w4": FEW["llmc-gptq-w4"],
    "llmc-smooth-w8a8": FEW["llmc-smooth-w8a8"],
    "modelopt-nvfp4": FEW["modelopt-nvfp4"],
}


def main(folder, pattern=""):
    fit_torch_to_the_cpu()
    for blocks, recipes in ((FEW_BLOCKS, FEW), (ALL_BLOCKS, WHOLE)):
        for name, quantize in recipes.items():
            out = Path(folder) / f"{name}-{blocks}"
            if out.exists() or not re.search(pattern, out.name):
                continue
            start, (model, tokenizer) = time.process_time(), dense_model(Path(folder), blocks)
            try:
                quantize(model, tokenizer, out)
            except Exception:
                traceback.print_exc()
                shutil.rmtree(out, ignore_errors=True)
                print(f"{out.name}: failed", flush=True)
            else:
                tokenizer.save_pretrained(out)
                print(f"{out.name}: made in {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
