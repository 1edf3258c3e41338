import json
import random
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

import weighbridge
from scripts.family_facts.writing import DATA, entry_texts
from tests.support.meta_models import as_saved, meta_model, needs_the_recorded_release
from tests.support.models import save_model
from tests.support.planting import codes_of, edited_json, edited_tensors, only, remove
from weighbridge.families import Role, entries, family, family_of
from weighbridge.families.sizes import Sizes

GENERATED = sorted(path.stem for path in DATA.glob("*.toml"))
WITH_A_CLASS = [name for name in GENERATED if entries.entry_of(name).architecture]


def of(model_type, **config):
    return family_of({"model_type": model_type, **config})


@needs_the_recorded_release
@pytest.mark.parametrize("model_type", ["llama", "gemma3", *random.Random(0).sample(WITH_A_CLASS, 4)])
def test_an_entry_is_what_the_script_writes(model_type):
    assert entry_texts(model_type)[model_type] == (DATA / f"{model_type}.toml").read_text()


def test_every_entry_is_whole():
    written = tomllib.loads((entries.FOLDER / "written.toml").read_text())
    for model_type in (*GENERATED, *written):
        entry = entries.entry_of(model_type)
        assert of(model_type).is_known or model_type in written, model_type
        sizes, tails = Sizes(entry, {}), {key.partition(".#.")[2] or key for key in entry.parts}
        assert not entry.embedding or entry.embedding in entry.parts, model_type
        for part in entry.parts.values():
            word, _, other = part.when.partition(" ")
            assert word not in ("with", "without") or other in tails, (model_type, part)
            assert len(sizes.shape(part.shape)) == len(part.shape.split(", ")) * bool(part.shape)


@pytest.mark.parametrize("model_type", ["mixtral", "llava", "qwen2_vl", "gemma3", "nemotron_h", "gpt_neox"])
def test_names_in_memory_are_those_of_transformers(model_type):
    model = meta_model(model_type)
    checkpoint, state = as_saved(model), model.state_dict()
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    for name in checkpoint.tensors:
        wanted = rename_source_key(name, renamings, [], model.base_model_prefix, state)[0]
        assert family_of(checkpoint.config).loaded_name(name) == wanted


@pytest.mark.parametrize(
    ("model_type", "module", "role", "is_block_linear"),
    [
        ("mixtral", "model.layers.7.block_sparse_moe.experts.3.w1", Role.EXPERT, True),
        ("mixtral", "model.layers.7.block_sparse_moe.gate", Role.ROUTER, False),
        ("hunyuan_v1_moe", "model.layers.0.mlp.gate.wg", Role.ROUTER, False),
        ("gemma4", "model.language_model.layers.1.experts.0.up_proj", Role.EXPERT, True),
        ("gemma4", "model.embed_vision.embedding_projection", Role.TOWER, False),
        ("git", "git.image_encoder.vision_model.encoder.layers.0.mlp.fc1", Role.TOWER, False),
        ("deepseek_v4", "head", Role.HEAD, False),
        ("deepseek_v4", "embed", Role.EMBEDDING, False),
        ("deepseek_v4", "layers.0.attn.wq_a", Role.ATTENTION, True),
        ("glm4_moe", "model.layers.46.eh_proj", Role.DRAFT, True),
        ("gpt2", "h.0.mlp.c_fc", Role.MLP, True),
        ("whisper", "proj_out", Role.HEAD, False),
        ("novel", "model.layers.0.self_attn.q_proj", Role.ATTENTION, True),
        ("novel", "visual.blocks.0.attn.qkv", Role.TOWER, False),
        ("../written", "model.layers.0.mlp.gate", Role.ROUTER, False),
    ],
)
def test_roles(model_type, module, role, is_block_linear):
    assert (of(model_type).role(module), of(model_type).is_block_linear(module)) == (role, is_block_linear)


def test_a_wrapper_takes_its_decoder_from_its_config():
    norm = "language_model.model.layers.0.input_layernorm.weight"
    wrapped = {kind: of("llava", text_config={"model_type": kind}) for kind in ("llama", "gemma", "novel")}
    assert [each.norm_offset(norm) for each in wrapped.values()] == [0, 1, None]
    assert [each.ties_head for each in wrapped.values()] == [False, True, None]
    assert of("internvl_chat", llm_config={"model_type": "qwen2"}).is_known


def test_fused_sets_are_those_of_the_model_type():
    pair = ["layers.0.attn.wq_a", "layers.0.attn.wkv"]
    assert of("deepseek_v4").fused_sets(pair) == [pair]
    assert of("deepseek_v4").fused_parts("layers.0.attn.fused_wqa_wkv") == tuple(pair)
    assert len(of("llama").fused_sets(pair)) == 2
    assert of("olmo_hybrid").fused_name("layers.0.linear_attn.q_proj").endswith(".in_proj_qkvz")
    assert of("olmo_hybrid").fused_name("layers.3.self_attn.q_proj").endswith(".qkv_proj")


def test_asking_a_family_imports_neither_torch_nor_transformers():
    program = (
        "import sys; from weighbridge.families import family_of;"
        "assert family_of({'model_type': 'gemma3'}).is_known;"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def entry_of_the_manual(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "families.md").read_text(encoding="utf-8")
    added, table = tomllib.loads(re.search(r"```toml\n(\[acme\].*?)```", page, re.DOTALL)[1]), entries._table

    def forget():
        for cached in (entries.entry_of, entries.lineage, family._family):
            cached.cache_clear()

    def add():
        monkeypatch.setattr(
            entries, "_table", lambda name: table(name) | (added if name == "written.toml" else {})
        )
        forget()

    yield add
    forget()


def test_one_entry_adds_a_family(tmp_path, entry_of_the_manual):
    folder = save_model(tmp_path / "acme")
    with edited_json(folder) as config, edited_tensors(folder) as tensors:
        config["model_type"] = "acme"
        for layer in range(config["num_hidden_layers"]):
            attention = f"model.layers.{layer}.self_attn"
            tensors[f"{attention}.gate_proj.weight"] = tensors[f"{attention}.q_proj.weight"].copy()
        remove(tensors, "model.norm")
    options = {"to": "compressed-tensors", "scheme": "w4a16-g32"}
    assert only(weighbridge.convert(folder, tmp_path / "guess", **options), "family-unknown").found == "acme"
    assert weighbridge.audit(folder).passed

    entry_of_the_manual()
    report = weighbridge.convert(folder, tmp_path / "known", **options)
    assert "family-unknown" not in codes_of(report, "warning")
    ignored = json.loads((tmp_path / "known" / "config.json").read_text())["quantization_config"]["ignore"]
    assert "model.layers.0.self_attn.gate_proj" in ignored
    assert only(weighbridge.audit(folder), "module-missing").tensor == "model.norm"
