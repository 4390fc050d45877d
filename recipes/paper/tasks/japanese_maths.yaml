task: japanese_maths
custom_dataset: !function paper_tasks.load
dataset_kwargs: {name: maths_search}
test_split: test
output_type: generate_until
doc_to_text: "次の指示に従って、応答を書いてください。途中の考え方は、日本語で順を追って説明してください。\n\n### 指示:\n{{question}}\n\n### 応答:\n"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["### 指示:"], max_gen_toks: 1024, do_sample: false}
process_results: !function paper_tasks.grade_maths
metric_list:
  - {metric: right_in_japanese, aggregation: mean, higher_is_better: true}
  - {metric: right, aggregation: mean, higher_is_better: true}
