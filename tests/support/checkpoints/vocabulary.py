"""Small but real BPE tokenizers, of the kinds that the families use."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.checkpoints.parts import write_json

CORPUS = """What is in this picture? Describe the image in one short sentence. How many people are there?
Read the text of the document and answer the question. Which colour is the largest bar of the chart?
The photo shows a red square, a green circle and a blue line on a white background. What is the capital of France?
You are a helpful assistant. system user assistant USER: ASSISTANT:
User: Assistant: compare these two pictures""".splitlines()
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_byte_level(out_dir, special_tokens, tokenizer_class, **settings):
    """As GPT-2 and Qwen have. Gives every token's id. `settings` go into tokenizer_config.json."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if tokenizer_class.startswith("Qwen"):
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(QWEN_SPLIT), behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.model.save(str(out_dir))
    return _write(tokenizer, out_dir, special_tokens, {"tokenizer_class": tokenizer_class, **settings})


def _with_byte_fallback(first_pieces):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=180, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    pieces = [*first_pieces, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(merge) for merge in learnt["merges"]]
    return Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))


def write_gemma(out_dir, special_tokens, **settings):
    """As Llama's, but with no space before the first word."""
    named = {
        "pad_token": "<pad>",
        "eos_token": "<eos>",
        "bos_token": "<bos>",
        "unk_token": "<unk>",
        "mask_token": "<mask>",
    }
    tokenizer = _with_byte_fallback(named.values())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    if settings.get("add_bos_token"):
        tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", "<bos> $A <bos>:1 $B:1", [("<bos>", 2)])
    config = {"tokenizer_class": "GemmaTokenizer", **named, **settings}
    return _write(tokenizer, out_dir, [*named.values(), *special_tokens], config)


def write_llama(out_dir, special_tokens, **settings):
    """As Llama 2 and Mistral have: `▁` for a space, bytes for the unknown, and `<s>` in front."""
    tokenizer = _with_byte_fallback(["<unk>", "<s>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True, "legacy": False}
    config = {"tokenizer_class": "LlamaTokenizer", **named, **settings}
    return _write(tokenizer, out_dir, ["<unk>", "<s>", "</s>", *special_tokens], config)


def _write(tokenizer, out_dir, special_tokens, config):
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(out_dir / "tokenizer.json"))
    added = {str(token.pop("id")): token for token in json.loads(tokenizer.to_str())["added_tokens"]}
    write_json(
        out_dir / "tokenizer_config.json",
        {"added_tokens_decoder": added, "clean_up_tokenization_spaces": False, "model_max_length": 4096, **config},
    )
    return tokenizer.get_vocab()
