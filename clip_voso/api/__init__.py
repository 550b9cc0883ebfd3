"""What users import: a function for each job. It is the only layer that knows every learner."""
