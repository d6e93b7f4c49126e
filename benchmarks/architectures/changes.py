"""What a type needs beyond the generic shrinking."""

from typing import Any

_ROTARY = {"rope_type": "default", "rope_theta": 10000.0}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4_EXP = _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2, "hc_lowrank": 8}
_AUDIO_CODEC = {"num_filters": 2, "depths": [1] * 7}

CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"block_size": 4, "num_random_blocks": 1},
    "bigbird_pegasus": {"block_size": 4, "num_random_blocks": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROTARY | {"mrope_section": [2, 2, 4]}}
    },
    "cvt": {"depth": [1, 2, 3]},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dory": {"sliding_window": 64},  # transformers fails past its window
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_input_size": 64, "adapter_output_size": 64},
    },
    "efficientnet": {
        "image_size": 64,
        "width_coefficient": 0.5,
        "depth_coefficient": 0.5,
        "hidden_dim": 640,
    },
    "esm": {"vocab_size": 128, "mask_token_id": 4, "position_embedding_type": "rotary"},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 128},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1], "num_decoder_layers": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "imagegpt": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_num_heads": 2,
        "mlp_only_intermediate_size": 96,
    },
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "levit": {"depths": [1, 0, 0]},  # at 2 each, noise of 1e-7 moves its random logits by 30%
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 96},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16, "zero_expert_num": 2},
    "m2m_100": {
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
    },
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemo_speechlm": {
        "audio_config": {"diarization_config": {"head_config": {"audio_hidden_size": 64}}}
    },
    "perceiver": {"num_self_attends_per_block": 2, "num_latents": 8, "image_size": 8},
    # Its scaling changes at half of its positions.
    "phi3": {
        "rope_parameters": _ROTARY
        | {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    },
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "local"],  # its other kind of layer hashes at random
        "axial_pos_shape": [8, 8],
        "axial_pos_embds_dim": [32, 32],
        "local_attn_chunk_length": 8,
    },
    "smollm3": {
        "use_sliding_window": True,
        "sliding_window": 8,
        "no_rope_layers": [1, 0],
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "t5": {"decoder_start_token_id": 0},
    "vibevoice_asr": {
        "acoustic_tokenizer_encoder_config": _AUDIO_CODEC,
        "semantic_tokenizer_encoder_config": _AUDIO_CODEC,
    },
    "xlm": {"mask_token_id": 4},
    "xlstm": {"num_blocks": 2, "hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
    },
    "zaya": {"num_experts_per_tok": 1},
}
