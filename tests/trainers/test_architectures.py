"""Every causal architecture is either exact under `Trainer`, or refused before step 0."""

import numpy as np
import pytest

import agnoload as ag
from tests.trainers.ranks import LENGTHS, SOURCE, weights
from tests.trainers.tiny import descend, model_of, next_token_losses, trainer_of

EXACT = """Llama Mistral Mixtral Qwen2 Qwen3 Qwen2Moe Qwen3Moe Gemma Gemma2 Gemma3 Phi Phi3 Olmo
Olmo2 Granite Cohere StableLm Starcoder2 SmolLM3 GPTNeoX GPT2LMHeadModel GPTBigCode Persimmon
Falcon OPT GPTJ XGLM"""
REFUSED_PACKED = "Bloom Mpt Mamba Bart"
SOME, SIZES = SOURCE[:11], LENGTHS[:11]
PLANS = {
    "padded": ag.bucket(SIZES, max_tokens=192, max_shapes=1, row_multiple=4),
    "packed": ag.pack(SIZES, max_tokens=128, row_length=32, row_multiple=4),
}


@pytest.mark.parametrize("name", EXACT.split() + REFUSED_PACKED.split())
def test_packed_padded_and_accumulated_steps_are_exact_or_refused(name, tmp_path):
    kind = name if name.endswith("Model") else f"{name}ForCausalLM"
    before = weights(model_of(kind))
    expected = weights(descend(model_of(kind), [range(len(SOME))], next_token_losses))
    assert np.abs(expected - before).max() > 1e-4
    for layout, parts in [("padded", 4), ("packed", 2)]:
        assert len(PLANS[layout]) == 1
        trainer = trainer_of(tmp_path, model_of(kind), ag.Batches(SOME, PLANS[layout]), parts=parts)
        if layout == "packed" and name in REFUSED_PACKED.split():
            with pytest.raises(ValueError, match=r"see each other.*Plan with bucket"):
                trainer.train()
            np.testing.assert_array_equal(weights(trainer.model), before)
        else:
            trainer.train()
            np.testing.assert_allclose(weights(trainer.model), expected, atol=3e-6, rtol=1e-5)
