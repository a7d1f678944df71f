"""After mistralai/Ministral-3-3B-Instruct-2512, with the tensor names of Mistral-Small-3.1."""

from tests.support.checkpoints.gemma import TOWER
from tests.support.checkpoints.parts import CLIP_MEAN, CLIP_STD, write_json, write_model
from tests.support.checkpoints.vocabulary import write_byte_level

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m['role'] == 'user' %}[INST]{% endif %}"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for c in m['content'] %}"
    "{{ '[IMG]' if c['type'] == 'image' else c['text'] }}{% endfor %}{% endif %}"
    "{{ '[/INST]' if m['role'] == 'user' else eos_token }}{% endfor %}"
)
OLD_NAMES = [
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head", "language_model.lm_head"),
    (r"^model\.", ""),
]


def build(out_dir, sizes):
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    special = [*named.values(), "[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    ids = write_byte_level(out_dir, special, "PreTrainedTokenizerFast", **named)
    write_json(out_dir / "chat_template.json", {"chat_template": TEMPLATE})
    write_json(out_dir / "generation_config.json", {"bos_token_id": ids["<s>"], "eos_token_id": ids["</s>"]})
    images = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "patch_size": 14, "size": {"longest_edge": 252}}
    write_json(out_dir / "preprocessor_config.json", images | {"image_processor_type": "PixtralImageProcessorFast"})
    processor = {"patch_size": 14, "spatial_merge_size": 2, "processor_class": "PixtralProcessor"}
    write_json(out_dir / "processor_config.json", processor)
    # So short a training length makes the queries' scale change within the tests' prompts.
    rotation = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 64.0, "original_max_position_embeddings": 64}
    text = sizes.text_config(len(ids)) | {"model_type": "ministral3", "head_dim": sizes.hidden // sizes.heads}
    text |= {"rope_parameters": rotation | {"llama_4_scaling_beta": 0.1}}
    config = {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "image_token_index": ids["[IMG]"],
        "spatial_merge_size": 2,
        "text_config": text,
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 32, "image_size": 252, "patch_size": 14},
    }
    write_model(out_dir, config, sizes, OLD_NAMES)
