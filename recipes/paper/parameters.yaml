# The parameter-space search of Akiba et al. (arXiv 2403.13187), with evomerge's own refinements off.
#
# You supply, as JSON lines with a "question" in Japanese and a numeric "answer":
#   data/maths_search.jsonl  to search on. The authors translated the 1,069 GSM8K test problems that are not in MGSM,
#                            and did not publish them.
#   data/maths_test.jsonl    held out: the 250 Japanese problems of MGSM.
#
# It departs from the paper in the prompt's wording, the language detector, and weights bounded to [0, 2]. The winner
# is the best of the best candidate, the optimiser's mean, the start and the best source.
#
# Cost: 1,000 candidates that each write 1,069 answers of up to 1,024 tokens, which is up to 1.1 billion tokens.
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
output: {like: japanese}
