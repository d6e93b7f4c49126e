_target_: runner.tasks.question_answering.QuestionAnswering
name: question-answering
stride: 128
max_answer_tokens: 30
