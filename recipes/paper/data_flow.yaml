# The data-flow search of Akiba et al. (arXiv 2403.13187), with evomerge's own refinements off.
#
# You supply, as JSON lines with a "question" in Japanese and a numeric "answer":
#   data/maths_search.jsonl  to search on. The authors translated the 1,069 GSM8K test problems that are not in MGSM,
#                            and did not publish them.
#   data/maths_test.jsonl    held out: the 250 Japanese problems of MGSM.
#
# It departs from the paper in the prompt's wording, the language detector, a diagonal covariance, and our own step
# size for the scales, whose running product stays within 0.1 to 10. The 200 documents that choose among the last
# generations' leaders are a random sample, and the scales are folded into a stock checkpoint.
#
# Cost: 12,800 candidates that each write 200 answers of up to 1,024 tokens, which is up to 2.6 billion tokens, through
# paths of up to 192 layers.
models:
  abel: GAIR/Abel-7B-002
  japanese: augmxnt/shisa-gamma-7b-v1
fitness:
  task_path: ./tasks
  tasks: [japanese_maths]
  holdout: [japanese_maths_test]
keep_chat: false
stages:
  - name: route
    space: data_flow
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
output: {like: abel}
