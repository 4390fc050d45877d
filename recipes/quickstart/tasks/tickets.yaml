task: tickets
custom_dataset: !function quickstart_data.load
dataset_kwargs: {kind: tickets}
test_split: test
output_type: multiple_choice
doc_to_text: "Text: {{text}}\nAnswer:"
doc_to_choice: [falcon, otter, badger, heron, lynx]
doc_to_target: label
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
