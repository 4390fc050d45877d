# The vision-language search of Akiba et al. (arXiv 2403.13187), with evomerge's own refinements off: LLaVA's language
# model is blended with a Japanese one, and its vision tower and projector are kept.
#
# You supply data/vqa.jsonl: JSON lines with an "image" (a file, relative to data/), a "question" and an "answer" in
# Japanese, such as a sample of the Japanese Visual Genome VQA set.
#
# It departs from the paper in the prompt's wording, the language detector, ROUGE-L over characters, and a holdout
# taken from the same file. The budget and the bounds are those of parameters.yaml.
#
# Cost: 1,000 candidates that each answer four fifths of your questions, through transformers' own generate. That is
# much slower than a text task, so start with a `limit`.
base: mistralai/Mistral-7B-v0.1
models:
  llava: llava-hf/llava-v1.6-mistral-7b-hf
  japanese: augmxnt/shisa-gamma-7b-v1
fitness:
  task_path: ./tasks
  tasks: [japanese_vqa]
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
output: {like: llava}
