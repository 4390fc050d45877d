task: polite_tickets
custom_dataset: !function quickstart_data.load
dataset_kwargs: {kind: polite_tickets}
test_split: test
output_type: generate_until
doc_to_text: "Text: {{text}}\nAnswer:"
doc_to_target: label
generation_kwargs: {until: ["\n"], max_gen_toks: 16}
filter_list: [{name: trimmed, filter: [{function: remove_whitespace}, {function: take_first}]}]
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
