"""Writes a seeded Qwen3-MoE model of 3 MB: python tiny_model.py FOLDER

Its weights are random and its words are `t1` to `t1023`. The folder also gets `reference.json`,
the greedy answer of transformers itself to one prompt, to hold an engine against.
"""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

END = "<end>"
WORDS = [END, *(f"t{token}" for token in range(1, 1024))]
PROMPT = list(range(10, 26))
ANSWER_TOKENS = 16


def make_model() -> Qwen3MoeForCausalLM:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=len(WORDS),
        eos_token_id=WORDS.index(END),
        max_position_embeddings=8192,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        intermediate_size=128,
        moe_intermediate_size=64,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        tie_word_embeddings=False,
        # Ten times the usual, so that the experts decide the answer and near ties are rare.
        initializer_range=0.2,
    )
    return Qwen3MoeForCausalLM(config).eval()


def make_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {word: token for token, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=END))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


@torch.no_grad()
def greedy_answer(model: Qwen3MoeForCausalLM) -> dict[str, list[int] | list[float]]:
    tokens: list[int] = []
    logprobs: list[float] = []
    for _ in range(ANSWER_TOKENS):
        logits = model(torch.tensor([PROMPT + tokens])).logits[0, -1]
        logprob, token = logits.log_softmax(dim=-1).max(dim=-1)
        tokens.append(int(token))
        logprobs.append(float(logprob))
    return {"prompt": PROMPT, "tokens": tokens, "logprobs": logprobs}


def main(folder: Path) -> None:
    model = make_model()
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "reference.json").write_text(json.dumps(greedy_answer(model)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
