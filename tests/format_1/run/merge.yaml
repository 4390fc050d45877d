format: 1
sources:
  base:
    path: ../base
    fingerprint: xxh3:50403c7fa2a888f5cd43dd7c17f05c91
  a:
    path: ../a
    fingerprint: xxh3:32d37ac233fd2e08f13452d2bab207dd
  b:
    path: ../b
    fingerprint: xxh3:8e5f900c1bfba45a780cb9a877f3f58a
base: base
stages:
- name: blend
  space: parameters
  method: dare_ties
  base: base
  seed: 0
  freeze: []
  parameters:
    normalize: false
  models:
    a:
      weight:
        embed_tokens.weight: 1.15411
        lm_head.weight: 1.15411
        norm.weight: 1.15411
        layers.0.input_layernorm.weight: 0.85671
        layers.0.mlp.down_proj.weight: 0.85671
        layers.0.mlp.gate_proj.weight: 0.85671
        layers.0.mlp.up_proj.weight: 0.85671
        layers.0.post_attention_layernorm.weight: 0.85671
        layers.0.self_attn.k_proj.weight: 0.85671
        layers.0.self_attn.o_proj.weight: 0.85671
        layers.0.self_attn.q_proj.weight: 0.85671
        layers.0.self_attn.v_proj.weight: 0.85671
        layers.1.input_layernorm.weight: 0.85798
        layers.1.mlp.down_proj.weight: 0.85798
        layers.1.mlp.gate_proj.weight: 0.85798
        layers.1.mlp.up_proj.weight: 0.85798
        layers.1.post_attention_layernorm.weight: 0.85798
        layers.1.self_attn.k_proj.weight: 0.85798
        layers.1.self_attn.o_proj.weight: 0.85798
        layers.1.self_attn.q_proj.weight: 0.85798
        layers.1.self_attn.v_proj.weight: 0.85798
      density:
        embed_tokens.weight: 1.0
        lm_head.weight: 1.0
        norm.weight: 1.0
        layers.0.input_layernorm.weight: 1.0
        layers.0.mlp.down_proj.weight: 1.0
        layers.0.mlp.gate_proj.weight: 1.0
        layers.0.mlp.up_proj.weight: 1.0
        layers.0.post_attention_layernorm.weight: 1.0
        layers.0.self_attn.k_proj.weight: 1.0
        layers.0.self_attn.o_proj.weight: 1.0
        layers.0.self_attn.q_proj.weight: 1.0
        layers.0.self_attn.v_proj.weight: 1.0
        layers.1.input_layernorm.weight: 1.0
        layers.1.mlp.down_proj.weight: 1.0
        layers.1.mlp.gate_proj.weight: 1.0
        layers.1.mlp.up_proj.weight: 1.0
        layers.1.post_attention_layernorm.weight: 1.0
        layers.1.self_attn.k_proj.weight: 1.0
        layers.1.self_attn.o_proj.weight: 1.0
        layers.1.self_attn.q_proj.weight: 1.0
        layers.1.self_attn.v_proj.weight: 1.0
    b:
      weight:
        embed_tokens.weight: 0.1501
        lm_head.weight: 0.1501
        norm.weight: 0.1501
        layers.0.input_layernorm.weight: -0.0288
        layers.0.mlp.down_proj.weight: -0.0288
        layers.0.mlp.gate_proj.weight: -0.0288
        layers.0.mlp.up_proj.weight: -0.0288
        layers.0.post_attention_layernorm.weight: -0.0288
        layers.0.self_attn.k_proj.weight: -0.0288
        layers.0.self_attn.o_proj.weight: -0.0288
        layers.0.self_attn.q_proj.weight: -0.0288
        layers.0.self_attn.v_proj.weight: -0.0288
        layers.1.input_layernorm.weight: 0.10203
        layers.1.mlp.down_proj.weight: 0.10203
        layers.1.mlp.gate_proj.weight: 0.10203
        layers.1.mlp.up_proj.weight: 0.10203
        layers.1.post_attention_layernorm.weight: 0.10203
        layers.1.self_attn.k_proj.weight: 0.10203
        layers.1.self_attn.o_proj.weight: 0.10203
        layers.1.self_attn.q_proj.weight: 0.10203
        layers.1.self_attn.v_proj.weight: 0.10203
      density:
        embed_tokens.weight: 1.0
        lm_head.weight: 1.0
        norm.weight: 1.0
        layers.0.input_layernorm.weight: 1.0
        layers.0.mlp.down_proj.weight: 1.0
        layers.0.mlp.gate_proj.weight: 1.0
        layers.0.mlp.up_proj.weight: 1.0
        layers.0.post_attention_layernorm.weight: 1.0
        layers.0.self_attn.k_proj.weight: 1.0
        layers.0.self_attn.o_proj.weight: 1.0
        layers.0.self_attn.q_proj.weight: 1.0
        layers.0.self_attn.v_proj.weight: 1.0
        layers.1.input_layernorm.weight: 1.0
        layers.1.mlp.down_proj.weight: 1.0
        layers.1.mlp.gate_proj.weight: 1.0
        layers.1.mlp.up_proj.weight: 1.0
        layers.1.post_attention_layernorm.weight: 1.0
        layers.1.self_attn.k_proj.weight: 1.0
        layers.1.self_attn.o_proj.weight: 1.0
        layers.1.self_attn.q_proj.weight: 1.0
        layers.1.self_attn.v_proj.weight: 1.0
output:
  like: a
  dtype: bfloat16
  tokenizer: union
