"""Saves SmolLM2-135M-Instruct as F16, Q8_0 and Q4_0, for the experiments on llama.cpp.

It knows Llama models with a byte-level tokenizer. For others, use llama.cpp's own converter.
"""

import json
from pathlib import Path

import gguf
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save(model, tokenizer, path, kind, splitter):
    """`kind` is F32, F16, Q8_0 or Q4_0, and `splitter` llama.cpp's name of the pre-tokenizer."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(
        (getattr(config, "rope_parameters", None) or vars(config))["rope_theta"]
    )
    add_vocabulary(writer, tokenizer, splitter)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach().float().numpy()
        if ".q_proj." in name or ".k_proj." in name:
            # transformers rotates a head's two halves against each other, and llama.cpp neighbours.
            halves = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        # As in llama.cpp's own Q4_0, the table that gives the logits keeps more bits.
        is_table = "embed_tokens" in name or "lm_head" in name
        own = "F32" if weights.ndim == 1 else "Q8_0" if is_table and kind == "Q4_0" else kind
        stored = gguf.GGMLQuantizationType[own]
        target = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(target, gguf.quantize(weights, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer, tokenizer, splitter):
    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType["CONTROL" if i in special else "NORMAL"] for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_bos_token_id(tokenizer.bos_token_id or tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


if __name__ == "__main__":
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    Path("outputs/checkpoints").mkdir(parents=True, exist_ok=True)
    for kind in ("F16", "Q8_0", "Q4_0"):
        save(
            model,
            tokenizer,
            path := f"outputs/checkpoints/smollm2-{kind.lower()}.gguf",
            kind,
            "smollm",
        )
        print(f"Saved {path}")
