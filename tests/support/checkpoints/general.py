"""After stepfun-ai/GOT-OCR-2.0-hf, and after transformers' defaults for Muse Glimmer."""

from dataclasses import replace

from tests.support.checkpoints.gemma import TOWER, WINDOW
from tests.support.checkpoints.layouts import CHATML_TOKENS
from tests.support.checkpoints.parts import write_json, write_model
from tests.support.checkpoints.qwen_vl import TEMPLATE
from tests.support.checkpoints.vocabulary import write_byte_level


def _write_text_files(out_dir, markers, picture):
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    ids = write_byte_level(out_dir, [*CHATML_TOKENS, *markers], "PreTrainedTokenizerFast", **named)
    template = TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", picture)
    (out_dir / "chat_template.jinja").write_text(template)
    write_json(out_dir / "generation_config.json", {"eos_token_id": ids["<|im_end|>"]})
    return ids


def build_got_ocr2(out_dir, sizes):
    """The published model has no chat template, and so needs one like this."""
    ids = _write_text_files(out_dir, ["<img>", "<imgpad>", "</img>"], "<img><imgpad></img>\n")
    images = {"image_processor_type": "GotOcr2ImageProcessor", "size": {"height": 256, "width": 256}}
    write_json(out_dir / "preprocessor_config.json", images | {"processor_class": "GotOcr2Processor"})
    vision = {"image_size": 256, "patch_size": 4, "output_channels": 32, "mlp_dim": 64, "global_attn_indexes": []}
    config = {"model_type": "got_ocr2", "image_token_index": ids["<imgpad>"], "vision_config": TOWER | vision}
    write_model(out_dir, config | {"text_config": sizes.text_config(len(ids)) | {"model_type": "qwen2"}}, sizes)


def build_muse_glimmer(out_dir, sizes):
    ids = _write_text_files(out_dir, ["<|patch|>", "<|image_start|>", "<|image_end|>", "<|video|>"], "<|patch|>")
    parts = {
        "image_processor": {"image_processor_type": "MuseGlimmerImageProcessor", "max_image_tokens": 64},
        "video_processor": {"video_processor_type": "MuseGlimmerVideoProcessor"},
    }
    write_json(out_dir / "processor_config.json", parts | {"processor_class": "MuseGlimmerProcessor"})
    text = {"head_dim": 32, "sliding_window": WINDOW, "qk_scale_factor": 1.0, "output_multiplier": 0.75}
    config = {"model_type": "muse_glimmer", "image_token_id": ids["<|patch|>"], "video_token_id": ids["<|video|>"]}
    config |= {"out_hidden_size": 256, "projector_hidden_size": 128, "text_config": sizes.text_config(len(ids)) | text}
    vision = TOWER | {"pos_emb_height": 8, "pos_emb_width": 8}
    write_model(out_dir, config | {"vision_config": vision}, replace(sizes, norms_add_one=True))
