format: 1
sources:
  base: {path: base, fingerprint: 'xxh3:50403c7fa2a888f5cd43dd7c17f05c91'}
  a: {path: a, fingerprint: 'xxh3:32d37ac233fd2e08f13452d2bab207dd'}
  b: {path: b, fingerprint: 'xxh3:8e5f900c1bfba45a780cb9a877f3f58a'}
base: base
stages:
  - name: dropped
    space: parameters
    method: dare_ties
    base: base
    seed: 7
    freeze: [post_attention]
    models: {a: {weight: 0.7, density: 0.6}, b: {weight: 0.45, density: 0.35}}
  - name: ranked
    space: parameters
    method: della
    base: base
    parameters: {normalize: true, lambda: 1.1}
    models: {a: {density: 0.5, epsilon: 0.2}, dropped: {weight: 0.5, density: 0.7}}
  - name: trimmed
    space: parameters
    method: ties
    base: base
    layers: {base: [1, 2], b: [0, 1], ranked: [1, 2]}
    models:
      b: {density: 0.3}
      ranked:
        weight:
          layers.0.self_attn.q_proj.weight: 0.25
          layers.0.self_attn.k_proj.weight: 0.375
          layers.0.self_attn.v_proj.weight: 0.5
          layers.0.self_attn.o_proj.weight: 0.625
          layers.0.mlp.gate_proj.weight: 0.75
          layers.0.mlp.up_proj.weight: 0.875
          layers.0.mlp.down_proj.weight: 1.0
          layers.0.input_layernorm.weight: 1.125
          layers.0.post_attention_layernorm.weight: 1.25
          embed_tokens.weight: 1.375
          norm.weight: 1.5
          lm_head.weight: 1.625
  - {name: kept, space: unchanged, model: ranked}
  - name: route
    space: data_flow
    ends: kept
    exit: trimmed
    path: [[dropped, 0, 1.0], [trimmed, 0, 1.25], [kept, 1, 0.5], [a, 1, 1.5]]
output: {like: a, dtype: bfloat16, tokenizer: union}
