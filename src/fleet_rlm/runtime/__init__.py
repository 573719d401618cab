"""What is built on the interpreter: batches, questions and the chat agent."""
