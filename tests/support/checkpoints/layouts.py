"""Tensor names and shapes as published checkpoints list them, written out so that no model's code decides them."""

CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def affine(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def decoder(config, attention_extras):
    """A `model.*` and `lm_head` of Llama's kind."""
    width, mlp = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        **under("self_attn", attention_extras),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate_proj.weight": (mlp, width),
        "mlp.up_proj.weight": (mlp, width),
        "mlp.down_proj.weight": (width, mlp),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for index in range(config["num_hidden_layers"]):
        shapes |= under(f"model.layers.{index}", layer)
    return shapes | {"model.norm.weight": (width,), "lm_head.weight": (config["vocab_size"], width)}


def qwen2(config):
    width = config["hidden_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    return decoder(config, {"q_proj.bias": (width,), "k_proj.bias": (keys,), "v_proj.bias": (keys,)})


def siglip(config):
    """Without the pooling head."""
    width, mlp, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    layer = affine("layer_norm1", width) | affine("layer_norm2", width)
    layer |= affine("mlp.fc1", mlp, width) | affine("mlp.fc2", width, mlp)
    for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
        layer |= affine(f"self_attn.{name}", width, width)
    shapes = affine("embeddings.patch_embedding", width, 3, patch, patch)
    shapes["embeddings.position_embedding.weight"] = ((config["image_size"] // patch) ** 2, width)
    for index in range(config["num_hidden_layers"]):
        shapes |= under(f"encoder.layers.{index}", layer)
    return shapes | affine("post_layernorm", width)


def multihead_attention(width):
    return {"in_proj_weight": (3 * width, width), "in_proj_bias": (3 * width,), **affine("out_proj", width, width)}


def write_code_that_must_not_run(out_dir, *modules):
    for module in modules:
        (out_dir / f"{module}.py").write_text(f'raise SystemExit("The checkpoint\'s {module}.py ran.")\n')
