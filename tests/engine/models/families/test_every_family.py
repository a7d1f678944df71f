"""What must hold for every family, on a small stand-in for its checkpoint."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch

from tests.support.bundles import rounded_bundle
from tests.support.checkpoints import NAMES, checkpoint, float_export
from tests.support.inputs import engine_request
from tests.support.jobs import reuse_traced_graphs
from tests.support.oracles import Blotches, float32_model, stock_model
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.float_model.batch import pack_sequences
from vlmfarm_engine.models.float_model.decoder import FloatDecoder
from vlmfarm_engine.models.graphs.compiled import EXACT
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.graphs.weights import HEAD
from vlmfarm_engine.models.prompt import continuation
from vlmfarm_engine.models.runtimes import graph_model
from vlmfarm_engine.models.runtimes.decoders import PagedDecoder
from vlmfarm_engine.models.runtimes.genai_runner import serve_genai
from vlmfarm_engine.models.runtimes.graph_model import GraphModel
from vlmfarm_engine.pipeline.run import run
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.stages.verify.weights import read_weights

SAMPLES = {
    "square": Sample([Blotches(150, 150), "What is in this picture?"]),
    "wide": Sample([Blotches(310, 100), "Read the text of the document."]),
    "tall": Sample([Blotches(90, 260), "How many people are there?"]),
    "two": Sample([Blotches(200, 120), Blotches(76, 130), "compare these two pictures"]),
    "text": Sample(["What is the capital of France?"]),
    "past a window": Sample(
        [Blotches(150, 150), "Read the text of the document and answer the question. " * 8 + "Why?"]
    ),
}
NOT_IN_TRANSFORMERS = ("nanollava", "minicpmv", "minicpmv4", "internvl", "phi3_v")
ANSWER_TOKENS = 8
IN_INT8 = (HEAD, "mlp.gate", "router.proj", "expert_gate", "in_proj_a", "in_proj_b", "per_layer_model_projection")

each_sample = pytest.mark.parametrize("shape", SAMPLES)


class StandIn:
    """One family's checkpoint, export and job, each made when a test first needs it."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.family = open_family(checkpoint(name))
        self.model = float32_model(self.family)
        self.export = GraphModel(open_family(float_export(name)), EXACT)

    def embed(self, sample):
        return self.family.prompter.embed(sample, self.model)

    @torch.no_grad()
    def pytorch_logits(self, sample):
        """By transformers' own loading and forward pass, wherever it has the model."""
        if self.name in NOT_IN_TRANSFORMERS:
            hidden = self.model.decoder(inputs_embeds=self.embed(sample).embeds[None]).last_hidden_state
            return self.model.head(hidden)[0]
        return self.transformers_model(**self.family.prompter.encode(sample)).logits[0]

    @functools.cached_property
    def transformers_model(self):
        return stock_model(self.name)

    @functools.cached_property
    def manifest(self):
        spec = {"model": str(self.family.folder), "quantization": {"num_samples": 8}}
        with pytest.MonkeyPatch.context() as patch:
            reuse_traced_graphs(patch, self.name)
            return run(engine_request(self.folder, spec), lambda event: None)

    @functools.cached_property
    def bundle(self):
        assert all(check.passed for check in self.manifest.checks)
        return GraphModel(open_family(self.folder / "out_dir"), EXACT)

    @functools.cached_property
    def paged(self):
        return GraphModel(self.bundle.family, EXACT, PagedDecoder)


@pytest.fixture(scope="module", params=NAMES)
def stand_in(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    yield StandIn(request.param, folder)
    shutil.rmtree(folder)


def all_logits(model, prompt):
    model.decoder.start(len(prompt))
    return model.decoder.feed(prompt, last=len(prompt))


@each_sample
def test_the_float_export_gives_the_pytorch_models_logits(stand_in, shape):
    logits = all_logits(stand_in.export, stand_in.export.embed(SAMPLES[shape]))

    torch.testing.assert_close(logits, stand_in.pytorch_logits(SAMPLES[shape]), atol=5e-4, rtol=0)


@each_sample
def test_calibration_sees_the_prompt_that_the_graphs_make(stand_in, shape):
    ours, graphs = stand_in.embed(SAMPLES[shape]), stand_in.export.embed(SAMPLES[shape])
    if stand_in.name == "muse_glimmer":  # Its language graph starts with the norm that ends PyTorch's vision tower.
        ours, graphs = (replace(own, embeds=torch.rms_norm(own.embeds, [128])) for own in (ours, graphs))

    torch.testing.assert_close(vars(ours), vars(graphs), atol=2e-4, rtol=0)
    assert bool(ours.is_image.any()) == (shape != "text")
    if stand_in.name == "qwen3_vl" and shape != "text":
        assert torch.equal(ours.layer_inputs.abs().sum(-1) > 0, ours.is_image.expand(2, -1))


@pytest.mark.parametrize("shape", ["two", "past a window"])
def test_the_solvers_float_model_gives_the_pytorch_models_logits(stand_in, shape):
    decoder = FloatDecoder(float32_model(stand_in.family), frozenset())
    batch = pack_sequences([stand_in.embed(SAMPLES[shape])], [[]])

    logits = decoder.logits(decoder.run(batch.embeds, batch.layout, batch.layer_inputs))

    torch.testing.assert_close(logits, stand_in.pytorch_logits(SAMPLES[shape]), atol=5e-4, rtol=0)


def test_the_logits_follow_the_picture(stand_in):
    one, other = (Sample([Blotches(side, side), "What is this?"]) for side in (150, 151))
    last = [all_logits(stand_in.export, stand_in.export.embed(sample))[-1] for sample in (one, other)]

    assert (last[0] - last[1]).abs().max() > 0.1


@each_sample
def test_the_paged_graph_gives_the_stateful_graphs_logits(stand_in, shape):
    prompt = stand_in.bundle.embed(SAMPLES[shape])
    stateful, paged = (
        torch.stack([logits for _, logits in model.steps(prompt, ANSWER_TOKENS)])
        for model in (stand_in.bundle, stand_in.paged)
    )

    torch.testing.assert_close(paged, stateful, atol=5e-4, rtol=0)


def test_the_solver_is_closer_to_the_float_model_than_plain_rounding(stand_in):
    rounded = rounded_bundle(stand_in.export.family.folder, stand_in.folder / "rounded", group_size=128)
    samples = list(SAMPLES.values())
    prompts = [stand_in.export.embed(sample) for sample in samples]
    answers = stand_in.export.answer(prompts, 24)
    expected = torch.cat(stand_in.export.logits(prompts, answers)).log_softmax(-1)

    def kl(model):
        actual = torch.cat(model.logits([model.embed(sample) for sample in samples], answers)).log_softmax(-1)
        return (expected.exp() * (expected - actual)).sum(-1).mean()

    assert {layer.group_size for layer in stand_in.manifest.layers if not layer.name.endswith(IN_INT8)} == {128}
    assert kl(stand_in.bundle) < kl(GraphModel(open_family(rounded), EXACT))


def test_only_the_language_model_is_int4(stand_in):
    weights = read_weights(stand_in.bundle.family.folder)
    language = {weight.name: weight.precision for weight in weights.pop(LANGUAGE_GRAPH)}

    assert language == {name: "int8_asym" if name.endswith(IN_INT8) else "int4_asym" for name in language}
    assert language == {layer.name: layer.precision for layer in stand_in.manifest.layers}
    assert len(language) > 4 * stand_in.family.configs.text.num_hidden_layers
    assert {weight.precision for part in weights.values() for weight in part if not weight.is_float} == {"int8_sym"}


@pytest.mark.parametrize("backend", ["PA", "SDPA"])
def test_genai_gives_our_greedy_tokens_on_the_float_export(stand_in, backend, monkeypatch):
    monkeypatch.setenv("VISION_PREPROCESS", "CPP")  # by default it resizes for Qwen with another filter than Pillow's
    family, samples = stand_in.export.family, list(SAMPLES.values())
    if not family.served_by_genai:
        assert stand_in.name.startswith(("smolvlm", "hunyuan", "mistral3", "phi3_v", "got_ocr2", "muse_glimmer"))
        pytest.skip("GenAI does not serve this family")
    if (stand_in.name, backend) == ("gemma3", "SDPA"):
        # That back end counts this family's prompt from 1 and its answer from 0, so one position is used twice.
        def repeating(prompt, embeds):
            tokens = continuation(prompt, embeds)
            return replace(tokens, positions=tokens.positions - int(len(prompt) > 1))

        monkeypatch.setattr(graph_model, "continuation", repeating)
    answers = stand_in.export.answer([stand_in.export.embed(sample) for sample in samples], ANSWER_TOKENS)

    replies = serve_genai(
        family, EXACT | {"ATTENTION_BACKEND": backend}, samples, [ANSWER_TOKENS] * len(samples)
    ).replies

    ours = [[token for token in answer if token not in family.prompter.end_tokens] for answer in answers]
    for (shape, sample), reply, answer in zip(SAMPLES.items(), replies, ours, strict=True):
        if reply.tokens != answer:  # Only where the two best logits are closer than the export is exact.
            place = next(index for index, token in enumerate(reply.tokens) if token != answer[index])
            (logits,) = stand_in.export.logits([stand_in.export.embed(sample)], [answer])
            assert logits[place, answer[place]] - logits[place, reply.tokens[place]] < 5e-4, shape
