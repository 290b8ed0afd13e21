task: perplexity
output_type: loglikelihood_rolling
dataset_path: json
dataset_kwargs: {data_files: {test: data/test.jsonl}}
test_split: test
doc_to_text: ""
doc_to_target: passage
metric_list: [{metric: bits_per_byte}]
