"""draft="mtp": guesses from a model's own layer for multi-token prediction."""

import json
import re

import numpy as np
import pytest
from families import FAMILIES, IDS, RECORDS, SIZES, recorded_folder, weight
from safetensors.numpy import load_file, save_file
from support import normed

import cera_wgpu as cw

WIDTH = SIZES["hidden_size"]
JOIN = {"eh_proj": (WIDTH, 2 * WIDTH), "enorm": (WIDTH,), "hnorm": (WIDTH,), "shared_head.norm": (WIDTH,)}
QWEN_NAMES = dict(zip(JOIN, ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")))


def add_layer(folder, layer):
    """Adds a layer for guessing under the family's own names. `layer` has its attention and its MLP."""
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    join = {name: weight(name, shape) for name, shape in JOIN.items()}
    if config["model_type"].startswith("qwen"):
        added = {f"mtp.layers.0.{name}": values for name, values in layer.items()}
        added |= {f"mtp.{QWEN_NAMES[name]}.weight": values for name, values in join.items()}
        config["mtp_num_hidden_layers"] = 1
    else:
        start = f"model.layers.{config['num_hidden_layers']}."
        added = {start + name: values for name, values in layer.items()}
        added |= {f"{start}{name}.weight": values for name, values in join.items()}
        added[f"{start}shared_head.head.weight"] = tensors["lm_head.weight"]
        config["num_nextn_predict_layers"] = 1
    save_file(tensors | added, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def layer_of(folder, number):
    tensors = load_file(folder / "model.safetensors")
    found = {re.fullmatch(rf".*layers\.{number}\.(.*)", name): values for name, values in tensors.items()}
    return {match[1]: values for match, values in found.items() if match}


def drafts_of(model, prompts, count):
    """Returns the replies, and each draft with the ids that it followed."""
    drafter, drafts = model.engine.drafter, []
    propose = drafter.propose

    def noting(running, vocabulary):
        propose(running, vocabulary)
        drafts.extend((tuple(each.ids), tuple(each.draft)) for each in running if each.draft)

    drafter.propose, drafter.note = noting, lambda *_: None  # so that it never pauses
    replies = model.complete(prompts, count)
    del drafter.propose
    return [reply.ids for reply in replies], drafts


def test_the_reply_is_the_plain_one_in_a_batch_from_the_cache_and_once_saved(tmp_path, caplog):
    folder = recorded_folder("deepseek3", tmp_path)
    add_layer(folder, layer_of(folder, 1))
    prompts = [IDS[:30], IDS[:9]]  # the first crosses into a new page
    plain = [reply.ids for reply in cw.llm.load(folder, precision="exact").complete(prompts, 7)]
    model = cw.llm.load(folder, precision="exact", draft="mtp")
    replies, drafts = drafts_of(model, prompts, 7)
    assert replies == plain and max(len(draft) for _, draft in drafts) == 3
    assert drafts_of(model, prompts, 7) == (plain, drafts)
    model.save(tmp_path / "saved.gguf")
    caplog.clear()  # of the warning that it has no vocabulary
    saved = cw.llm.load(tmp_path / "saved.gguf", precision="exact", draft="mtp")
    assert drafts_of(saved, prompts, 7) == (plain, drafts)
    assert cw.llm.plan(tmp_path / "saved.gguf").device_bytes < saved.plan.device_bytes


@pytest.mark.slow
def test_a_recurrent_model_on_two_devices(tmp_path, device):
    folder = recorded_folder("qwen35moe", tmp_path)
    add_layer(folder, layer_of(folder, 1))
    plain = cw.llm.load(folder, precision="exact").generate(IDS[:30], 7)
    one = drafts_of(cw.llm.load(folder, precision="exact", draft="mtp"), [IDS[:30]], 7)
    spread = cw.llm.load(folder, precision="exact", draft="mtp", device=[device, cw.Device()])
    assert one[0] == [plain] and one[1]
    assert drafts_of(spread, [IDS[:30]], 7) == one


@pytest.mark.slow
def test_nemotron_has_its_attention_and_its_experts_as_two_layers(tmp_path):
    folder = recorded_folder("nemotron-h-moe", tmp_path)
    added = {f"mtp.layers.0.{name}": values for name, values in layer_of(folder, 2).items()}
    added |= {f"mtp.layers.1.{name}": values for name, values in layer_of(folder, 1).items()}
    added |= {f"mtp.layers.0.{name}.weight": weight(name, JOIN[name]) for name in list(JOIN)[:3]}
    added["mtp.layers.1.final_layernorm.weight"] = weight("last", (WIDTH,))
    save_file(load_file(folder / "model.safetensors") | added, folder / "model.safetensors")
    config = RECORDS["nemotron-h-moe"]["config"] | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    replies, drafts = drafts_of(cw.llm.load(folder, precision="exact", draft="mtp"), [IDS[:9]], 5)
    assert drafts and replies == [cw.llm.load(folder, precision="exact").generate(IDS[:9], 5)]


def test_a_model_without_such_a_layer_is_refused(tmp_path):
    with pytest.raises(cw.FormatError, match="needs a model with a layer for multi-token prediction"):
        cw.llm.plan(recorded_folder("lfm2", tmp_path), draft="mtp")


@pytest.mark.models
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek3", {"first_k_dense_replace": 0}),
        ("glm4moe", {"first_k_dense_replace": 0}),
        ("qwen35", {"layer_types": ["full_attention"]}),
    ],
)
def test_the_guesses_are_those_of_the_layer_in_transformers(tmp_path, family, changes):
    """There, the layer is a model of its own, which is given the joined inputs as embeddings."""
    import torch
    from test_architectures import randomized
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, settings = FAMILIES[family]
    main, guesser = (
        randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings | more)))
        for more in ({}, changes | {"num_hidden_layers": 1})
    )
    join = {name: weight(name, shape) for name, shape in JOIN.items()}
    guesser.model.norm.weight.copy_(torch.from_numpy(join["shared_head.norm"]))
    main.save_pretrained(tmp_path / "main"), guesser.save_pretrained(tmp_path / "guesser")
    folder = add_layer(tmp_path / "main", layer_of(tmp_path / "guesser", 0))

    def expected(ids, count):
        ids, eps, one = list(ids), main.config.rms_norm_eps, family == "qwen35"
        states = [np.zeros(WIDTH), *main.model(torch.tensor([ids[:-1]])).last_hidden_state[0].numpy()]
        for _ in range(count):
            embeddings = normed(main.model.embed_tokens.weight[ids].numpy(), join["enorm"] + one, eps)
            joined = np.hstack([embeddings, normed(np.array(states), join["hnorm"] + one, eps)])
            inputs = torch.from_numpy(joined @ join["eh_proj"].T).float()[None]
            state = guesser.model(inputs_embeds=inputs, use_cache=False).last_hidden_state[0, -1]
            states.append(state.numpy())
            ids.append(int(main.lm_head(state).argmax()))
        return tuple(ids[-count:])

    _, drafts = drafts_of(cw.llm.load(folder, precision="exact", draft="mtp"), [IDS[:29]], 8)
    assert len({id for _, draft in drafts for id in draft}) > 2
    assert [draft for _, draft in drafts] == [expected(ids, len(draft)) for ids, draft in drafts]
