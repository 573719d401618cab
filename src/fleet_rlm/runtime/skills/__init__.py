"""Skills and playbooks: a question that is asked again of new data need not pay for the model's exploration again."""
