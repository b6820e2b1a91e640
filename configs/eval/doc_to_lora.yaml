# The protocol of Doc-to-LoRA's paper. docs/evaluation.md lists what differs.
question_template: "Answer the following question. Output only the answer and do not output any other words.\n\nQuestion: {question}"
max_new_tokens: 256
truncation: middle
situation_in_document: true
drop_metrics: true
