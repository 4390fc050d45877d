# Akiba et al.'s (arXiv 2403.13187) parameter-space search, then a path through its winner and the Japanese model, with
# evomerge's own refinements off.
#
# You supply, as JSON lines with a "question" in Japanese and a numeric "answer":
#   data/maths_search.jsonl  to search on. The authors translated the 1,069 GSM8K test problems that are not in MGSM,
#                            and did not publish them.
#   data/maths_test.jsonl    held out: the 250 Japanese problems of MGSM.
#
# It departs from the paper as parameters.yaml and data_flow.yaml do.
#
# Cost: that of the two together, which is up to 3.7 billion tokens.
base: mistralai/Mistral-7B-v0.1
models:
  japanese: augmxnt/shisa-gamma-7b-v1
  wizard: WizardLMTeam/WizardMath-7B-V1.1
  abel: GAIR/Abel-7B-002
fitness:
  task_path: ./tasks
  tasks: [japanese_maths]
  holdout: [japanese_maths_test]
keep_chat: false
stages:
  - name: blend
    space: parameters
    method: dare_ties
    genes: model
    candidates: 1000
    documents: all
    rank_by: metric
    warm_start: false
    screening: false
  - name: route
    space: data_flow
    models: [blend, japanese]
    order: stacked
    paper_start: true
    repeats: 3
    scaling: matrix
    population: 128
    candidates: 12800
    documents: 200
    selection: 200
    rank_by: metric
    warm_start: false
    pace: 1
output: {like: japanese}
