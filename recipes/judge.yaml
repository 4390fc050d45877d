# A judge's marks as the fitness, with no reference answers. judge/judge.py names the variables that it needs.
models:
  pretrained: HuggingFaceTB/SmolLM2-135M
  instruct: HuggingFaceTB/SmolLM2-135M-Instruct
fitness:
  chat: true
  generation: {max_gen_toks: 96}
  tasks:
    - {name: explain, data: judge/questions.jsonl, prompt: question, reward: "judge/judge.py:judge", group_by: topic}
stages:
  - {name: blend, space: parameters, method: linear, genes: 10}
output: {like: instruct}
