task: write
output_type: generate_until
dataset_path: json
dataset_kwargs: {data_files: {test: data/test.jsonl}}
test_split: test
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: answer
generation_kwargs: {until: ["\n", "."], max_gen_toks: 12, do_sample: false}
metric_list: [{metric: exact_match}]
