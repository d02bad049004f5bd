"""What training can minimize beside the next-token loss, one to a file."""

from tokengraft.pipeline.train.objectives import low_states, source, teacher

OBJECTIVES = (source.objective, teacher.objective, low_states.objective)
"""Each takes the run's spec, the two vocabularies and the student, and gives None where it does not apply."""
