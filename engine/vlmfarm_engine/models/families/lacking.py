"""What keeps each other type that optimum-intel exports from being compressed."""

_OWN_CODE = "transformers does not have the model, and a checkpoint's own code is never run"
_SEVERAL_GRAPHS = "its pictures pass through several graphs, and no family feeds them"

LACKING = {
    **dict.fromkeys(("maira2", "minicpmo", "minicpmv4_7", "minicpm_ocr", "videochat_flash_qwen"), _OWN_CODE),
    **dict.fromkeys(("lfm3_vl", "lfm3_omni"), "the installed transformers does not have the model"),
    **dict.fromkeys(("llava_next_video", "deepseek_ocr2", "qwen3_omni_moe"), _SEVERAL_GRAPHS),
    **dict.fromkeys(
        ("phi4mm", "phi4_multimodal"), "its language model has an adapter that is on for pictures and off for text"
    ),
    "gemma3n": "its layers carry several residual streams, and the solver follows one",
    "gemma4_unified": "its picture tokens need an attention mask that no family makes",
    "llama4": "its experts are stored transposed and it attends in chunks, and the solver does neither",
    "qwen3_asr": "it takes no pictures",
}
