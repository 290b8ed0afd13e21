# OpenCompass fills in the {{$NAME:default}} values from the environment.
models = [
    {
        "type": "opencompass.models.OpenAISDK",
        "abbr": "tokenway",
        "path": "{{$SERVED_NAME:}}",
        "openai_api_base": "{{$BASE_URL:}}",
        "key": "unused",
        "tokenizer_path": "{{$TOKENIZER:}}",
        "temperature": 0,
        "max_seq_len": 8192,
        "max_out_len": 12,
        "batch_size": 4,
        "query_per_second": 100,
    }
]
datasets = [
    {
        "type": "opencompass.datasets.CustomDataset",
        "abbr": "quiz",
        "path": "{{$DATA:}}",
        "reader_cfg": {"input_columns": ["question"], "output_column": "answer"},
        "infer_cfg": {
            "prompt_template": {
                "type": "PromptTemplate",
                "template": {"round": [{"role": "HUMAN", "prompt": "{question}"}]},
            },
            "retriever": {"type": "ZeroRetriever"},
            "inferencer": {"type": "GenInferencer"},
        },
        "eval_cfg": {"evaluator": {"type": "AccwithDetailsEvaluator"}},
    }
]
