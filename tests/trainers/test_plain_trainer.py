import pytest
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import agnoload as ag


def test_batches_are_not_taken_for_examples(tmp_path):
    batches = ag.Batches([{"tokens": [1, 2, 3]}] * 8, ag.bucket([3] * 8, max_tokens=6))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    with pytest.raises(ValueError, match=r"agnoload\.adapters\.transformers\.Trainer"):
        Trainer(model=model, args=arguments, train_dataset=batches).train()
