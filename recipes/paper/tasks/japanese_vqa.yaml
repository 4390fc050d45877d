task: japanese_vqa
custom_dataset: !function paper_tasks.load
dataset_kwargs: {name: vqa}
test_split: test
output_type: generate_until
doc_to_image: [image]
doc_to_text: "[INST] <image>\n画像を見て、次の質問に日本語で答えてください。\n{{question}} [/INST]"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["[INST]"], max_gen_toks: 128, do_sample: false}
process_results: !function paper_tasks.grade_vision
metric_list:
  - {metric: rouge_l, aggregation: mean, higher_is_better: true}
