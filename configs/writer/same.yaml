# The model that answers also writes the questions.
name: ${model.name}
